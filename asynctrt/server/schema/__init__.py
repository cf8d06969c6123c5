"""The protocol's messages, from the .proto files here. After changing one, run in this folder:

    python -m grpc_tools.protoc -I. --include_imports -o descriptors.binpb service.proto

Python that protoc generates would refuse any older protobuf, and would put its names in the
process's one default pool, where tritonclient has the same. Descriptors in a pool of our own do
neither.
"""

import copyreg
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_pool = descriptor_pool.DescriptorPool()
_classes = message_factory.GetMessages(
    descriptor_pb2.FileDescriptorSet.FromString(
        (files(__name__) / "descriptors.binpb").read_bytes()
    ).file,
    _pool,
)

SERVICE = _pool.FindServiceByName("inference.GRPCInferenceService")
InferRequest = _classes["inference.InferRequest"]
InferResponse = _classes["inference.InferResponse"]
StreamResponse = _classes["inference.StreamResponse"]
ModelConfig = _classes["inference.ModelConfig"]
InstanceGroup = _classes["inference.InstanceGroup"]
Control = _classes["inference.Control"]
DATA_TYPES = _pool.FindEnumTypeByName("inference.DataType")


def messages_of(method: str) -> tuple[Any, Any]:
    """The classes of its request and its response."""
    found = SERVICE.methods_by_name[method]
    return _classes[found.input_type.full_name], _classes[found.output_type.full_name]


def _config_from(data: bytes) -> Any:
    return ModelConfig.FromString(data)


# pickle finds a class by its module, and these have none.
copyreg.pickle(ModelConfig, lambda config: (_config_from, (config.SerializeToString(),)))
