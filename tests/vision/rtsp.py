"""A camera on loopback: RTSP, with H.264 in RTP over the same connection."""

import itertools
import re
import socket
import struct
import threading
import time
from contextlib import suppress

DESCRIPTION = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\n"
    "a=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\na=control:picture\r\n"
)
RATE = 100


class Camera:
    """It sends the packets over and over. Each must fit in one of RTP's."""

    def __init__(self, packets):
        self._packets, self._listener = packets, socket.create_server(("127.0.0.1", 0))
        self.url = f"rtsp://admin:secret@127.0.0.1:{self._listener.getsockname()[1]}/live"
        self.hanging_up = threading.Event()
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.hanging_up.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._thread.join()

    def _serve(self):
        with suppress(OSError):
            while True:
                with self._listener.accept()[0] as connection, suppress(OSError):
                    self._greet(connection)
                    self._play(connection)
                self.hanging_up.clear()

    def _greet(self, connection):
        method = ""
        while method != "PLAY":
            if not (request := connection.recv(4096).decode()):
                raise ConnectionError
            method, number = request.split()[0], re.search(r"CSeq: (\d+)", request)[1]
            body = DESCRIPTION * (method == "DESCRIBE")
            connection.sendall(
                f"RTSP/1.0 200 OK\r\nCSeq: {number}\r\nSession: 1\r\n"
                "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )

    def _play(self, connection):
        numbers = itertools.count()
        for tick, packet in enumerate(itertools.cycle(self._packets)):
            units = list(filter(None, re.split(b"\0?\0\0\1", packet)))
            for unit in units:
                kind, stamp = 96 | 128 * (unit is units[-1]), tick * 90000 // RATE
                rtp = struct.pack(">BBHII", 128, kind, next(numbers) % 65536, stamp, 1) + unit
                connection.sendall(struct.pack(">cBH", b"$", 0, len(rtp)) + rtp)
            time.sleep(1 / RATE)
            if self.hanging_up.is_set():
                return
