"""Real architectures with seeded weights, from timm, torchvision and transformers.

`python -m tests.benchmarks.architectures FOLDER EXPORTER [NAME...]` writes them with torch's
`script` or `dynamo` exporter. The transformers have two layers, and are narrower than usual.
"""

import sys
import traceback
from pathlib import Path

from tests.benchmarks.exporting import TOKENS, export_with

TIMM = """
    convnext_atto efficientnet_b0 regnety_002 ghostnet_100 repvit_m0_9 mobilevit_xxs
    deit_tiny_patch16_224 swin_tiny_patch4_window7_224 poolformer_s12 mixer_s32_224
    edgenext_xx_small pvt_v2_b0
"""
TORCHVISION = "resnet18 mobilenet_v3_small shufflenet_v2_x0_5 squeezenet1_1 mnasnet0_5 lraspp"
SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 5000}
WIDER = SMALL | {"intermediate_size": 256}
DECODER = WIDER | {"num_key_value_heads": 2, "use_cache": False}
TEXT = {
    "Bert": WIDER,
    "Roberta": WIDER,
    "DistilBert": SMALL | {"hidden_dim": 256},
    "Albert": WIDER,
    "Electra": WIDER,
    "MPNet": WIDER,
    "DebertaV2": WIDER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "ModernBert": WIDER | {"pad_token_id": 0},
    "T5Encoder": SMALL | {"d_ff": 256, "d_kv": 32},
    "CLIPText": WIDER | {"max_position_embeddings": 128},
    "GPT2": SMALL | {"use_cache": False},
    "Llama": DECODER,
    "Qwen2": DECODER,
}
SOUND = ["Wav2Vec2"]
SMALLER = {"min_size": 320, "max_size": 320, "rpn_post_nms_top_n_test": 100, "num_classes": 11}
DETECTORS = {
    "ssdlite320_mobilenet_v3_large": {"num_classes": 11},
    "fasterrcnn_resnet50_fpn": SMALLER,
    "maskrcnn_resnet50_fpn": SMALLER,
}
NAMES = [*TIMM.split(), *TORCHVISION.split(), *TEXT, *SOUND, *DETECTORS, "graph_network"]


def graph_network():
    """Two layers that each add up a node's neighbours."""
    import torch

    layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(2))

    def call(layers, given):
        x, (sources, targets) = given["nodes"], given["edges"]
        for layer in layers:
            sent = (x := layer(x))[sources]
            x = torch.zeros_like(x).scatter_add(0, targets[:, None].expand_as(sent), sent).relu()
        return x

    edges = torch.randint(0, 9, (2, 20)), (None, "edges")
    return layers, call, {"nodes": (torch.randn(9, 32), ("nodes",)), "edges": edges}


def detector(name):
    import torch
    from torchvision import models

    model = models.get_model(name, weights_backbone=None, **DETECTORS[name])
    settle(model.backbone, model.transform.normalize)

    def call(model, given):
        return tuple(model([given["image"][0]])[0].values())

    more = ["first", "second", *["masks"] * name.startswith("mask")]
    return model, call, {"image": (torch.rand(1, 3, 320, 320), ())}, more


def settle(model, prepare=lambda image: image):
    """With their first statistics, deep networks answer with a constant."""
    import torch

    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = None
        model.train()(prepare(torch.rand(4, 3, 224, 224)))


def made(name):
    """The module, how to call it, and its inputs as `export_with` takes them."""
    import torch

    torch.manual_seed(0)
    if name in (*DETECTORS, "graph_network"):
        return detector(name) if name in DETECTORS else graph_network()
    if name in TEXT or name in SOUND:
        import transformers

        kind = getattr(transformers, f"{name}Model")
        settings = TEXT.get(name, WIDER | {"conv_dim": (64,) * 7})
        model = kind(kind.config_class(**settings, attn_implementation="eager"))
        ids = torch.randint(1000, 2000, (2, 7))
        inputs = {"input_ids": (ids, TOKENS), "attention_mask": (torch.ones_like(ids), TOKENS)}
        if name in SOUND:
            inputs = {"input_values": (torch.randn(2, 4000), ("batch", "samples"))}
        return model, lambda model, given: model(**given)[0], inputs
    if name in TIMM.split():
        import timm

        model = timm.create_model(name)
    else:
        from torchvision import models

        settings = {"weights_backbone": None} if name == "lraspp" else {}
        model = models.get_model(f"{name}{'_mobilenet_v3_large' * bool(settings)}", **settings)
    settle(model)

    def call(model, given):
        found = model(given["image"])
        return found["out"] if isinstance(found, dict) else found

    return model, call, {"image": (torch.rand(2, 3, 224, 224), ("batch",))}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[3:] or NAMES:
        try:
            export_with(sys.argv[2], folder / f"{name}-{sys.argv[2]}.onnx", *made(name))
        except Exception:  # Each exporter fails on a few, and the rest are still worth having.
            print(f"{name} was not exported: {traceback.format_exc(0)[:300]}")
