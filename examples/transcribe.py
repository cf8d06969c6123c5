"""Write down what is said in WAV files, with Whisper. The files share each step's batches."""

import argparse
import time
from pathlib import Path
from typing import Any

import anyio
import numpy as np
from find_speech import RATE, Samples, read
from numpy.typing import NDArray
from tokenizers import Tokenizer

import asynctrt
import terminal
from asynctrt import steps

REPOSITORY = "Xenova/whisper-tiny"
WINDOW, HOP, BANDS = 400, 160, 80
FRAMES = 3000  # Thirty seconds. A longer file is cut into such pieces, which may cut a word.
MOST_TOKENS, BUCKET, AT_ONCE = 224, 32, 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sounds", nargs="+", type=Path, help="files or folders")
    parser.add_argument("--model", type=Path, help=f"a folder laid out like {REPOSITORY}")
    parser.add_argument("--language", default="en", help="the code of the language spoken")
    parser.add_argument("--device", default="auto", help="auto, cuda, cuda:1 or cpu")
    return parser.parse_args()


def mel_filters() -> NDArray[Any]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / growth, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * growth))
    pitches = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(pitches, own, [0, 2 / (own[2] - own[0]), 0]) for own in corners])


def spectrogram(samples: Samples) -> Samples:
    padded = np.pad(np.pad(samples, (0, FRAMES * HOP - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters() @ power.T, 1e-10))
    return np.asarray(np.maximum(levels, levels.max() - 8)[None] / 4 + 1, np.float32)


async def decode(
    decoder: asynctrt.Pool, tokenizer: Tokenizer, heard: asynctrt.Tensor, language: str
) -> str:
    """Each step sends all the tokens so far. No token sees a later one, so padding changes none."""
    names = ("startoftranscript", language, "transcribe", "notimestamps", "endoftext")
    *tokens, end = (tokenizer.token_to_id(f"<|{name}|>") for name in names)
    feed: dict[str, Any] = {"encoder_hidden_states": heard, "use_cache_branch": [False]}
    for name, spec in decoder.inputs.items():
        if name.startswith("past"):  # This branch does not read them.
            feed[name] = np.zeros((1, spec.shape[1], 1, spec.shape[3]), spec.dtype)

    while len(tokens) < MOST_TOKENS:
        ids = [tokens + [end] * (-len(tokens) % BUCKET)]
        found = await decoder.infer(feed | {"input_ids": ids}, outputs=["logits.indices"])
        if (token := int(found["logits.indices"][0, len(tokens) - 1, 0])) == end:
            break
        tokens.append(token)
    return str(tokenizer.decode([token for token in tokens if token < end])).strip()


async def main() -> None:
    arguments = parse_arguments()
    paths = terminal.files_in(arguments.sounds, [".wav"], "WAV file")
    encoding, decoding, vocabulary = (
        terminal.find_file(arguments.model, REPOSITORY, name)
        for name in ("onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx", "tokenizer.json")
    )
    tokenizer, limit, done = Tokenizer.from_file(vocabulary), anyio.Semaphore(AT_ONCE), []
    if tokenizer.token_to_id(f"<|{arguments.language}|>") is None:
        raise terminal.UserError(f"Whisper has no language {arguments.language!r}")
    shapes = {"input_features": ((1, BANDS, FRAMES), (8, BANDS, FRAMES))}
    axes = {
        "decoder_sequence_length": (BUCKET, MOST_TOKENS),
        "encoder_sequence_length / 2": (FRAMES // 2,) * 2,
    }
    async with (
        asynctrt.open_pool(encoding, device=arguments.device, shapes=shapes) as encoder,
        asynctrt.open_pool(
            decoding,
            device=encoder.device,
            axes=axes,
            max_batch=8,
            batching=encoder.device == "cpu" or None,  # A GPU has each branch proved apart.
            after={"logits": steps.top_k(1)},
        ) as decoder,
    ):

        async def transcribe(path: Path) -> None:
            async with limit:
                try:
                    samples = await anyio.to_thread.run_sync(read, path)
                except Exception as error:  # scipy has no one class for a damaged file.
                    return terminal.skip_file(asynctrt.InputError(f"{path}: {error}"))
                said = []
                for first in range(0, len(samples), FRAMES * HOP):
                    features = await anyio.to_thread.run_sync(
                        spectrogram, samples[first : first + FRAMES * HOP]
                    )
                    heard = await encoder.infer(features, on_device=True)
                    said.append(
                        await decode(
                            decoder, tokenizer, heard["last_hidden_state"], arguments.language
                        )
                    )
            done.append(path)
            return print(terminal.printable(f"{path}: {' '.join(said)}"), flush=True)

        start = time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for path in paths:
                tasks.start_soon(transcribe, path)
        if not done:
            raise terminal.UserError("no file could be read")
        terminal.print_rate(decoder, len(done), "files", time.perf_counter() - start)
        counts = decoder.statistics()
        print(f"Steps: {counts.answered} in {counts.batches} batches")


if __name__ == "__main__":
    terminal.run(main)
