"""Our messages, against their source and against NVIDIA's."""

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import service_pb2

from asynctrt.server import schema
from tests.server.conftest import NEEDS_THE_COMMAND

THEIRS = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]


def layout(message):
    """All that the wire, JSON and config.pbtxt show of it."""
    return {
        field.name: (
            field.number,
            field.type,
            field.is_repeated,
            field.is_packed,
            field.containing_oneof and {own.name for own in field.containing_oneof.fields},
            field.enum_type and {own.name: own.number for own in field.enum_type.values},
            field.message_type and field.message_type.GetOptions().map_entry,
            field.message_type and layout(field.message_type),
        )
        for field in message.fields
    }


@pytest.mark.parametrize("ours", list(schema.SERVICE.methods), ids=lambda method: method.name)
def test_each_method_is_as_tritonclient_has_it(ours):
    def described(method):
        streams = method.client_streaming, method.server_streaming
        return method.full_name, streams, layout(method.input_type), layout(method.output_type)

    assert described(ours) == described(THEIRS.methods_by_name[ours.name])


def test_only_tracing_and_logging_are_left_out():
    missing = set(THEIRS.methods_by_name) - set(schema.SERVICE.methods_by_name)
    assert missing == {"TraceSetting", "LogSettings"}


def test_the_descriptors_are_what_the_schema_compiles_to(tmp_path):
    folder, compiled = Path(schema.__file__).parent, tmp_path / "compiled"
    flags = "-I.", "--include_imports", "-o", compiled, "service.proto"
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags], cwd=folder, check=True)
    kept = FileDescriptorSet.FromString((folder / "descriptors.binpb").read_bytes())
    assert kept == FileDescriptorSet.FromString(compiled.read_bytes())


@NEEDS_THE_COMMAND
def test_the_server_needs_no_tritonclient_and_may_share_its_process():
    program = (
        "import sys, asynctrt.server.run, asynctrt.server.processes.front\n"
        "assert not {'tritonclient', 'grpc'} & set(sys.modules)\n"
        "import tritonclient.grpc"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
