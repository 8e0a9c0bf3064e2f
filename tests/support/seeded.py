"""Seeded weights that keep a deep network's activations in a natural range."""

import safetensors.torch
import timm
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


def seeded_timm(name):
    torch.manual_seed(0)
    model = timm.create_model(name, zero_init_last=False)
    for layer_name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            ends_branch = layer_name.endswith("bn3")
            torch.nn.init.uniform_(layer.weight, *((0.1, 0.3) if ends_branch else (0.8, 1.2)))
            torch.nn.init.uniform_(layer.bias, -0.1, 0.1)
            layer.momentum = 1
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 64, 64))
    return model.eval()


def save_seeded_timm(name, path):
    safetensors.torch.save_model(seeded_timm(name), str(path))
    return path


def save_seeded_detr(folder):
    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(num_labels=5))
    model.model.backbone.model.load_state_dict(seeded_timm("resnet50").state_dict(), strict=False)
    model.save_pretrained(folder)
    return folder


def save_seeded_siglip(folder):
    """The default encoder's vision tower at its full size, beside a text tower of one layer that reads bytes."""
    torch.manual_seed(0)
    vocabulary = {piece: number for number, piece in enumerate(["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    text = {"vocab_size": len(vocabulary), "num_hidden_layers": 1, "bos_token_id": None, "eos_token_id": None}
    text |= {"hidden_size": 48, "intermediate_size": 48, "projection_size": 768}
    transformers.SiglipModel(transformers.SiglipConfig(text_config=text)).save_pretrained(folder)
    transformers.SiglipImageProcessor(resample=2).save_pretrained(folder)
    return folder
