"""``compile_whisper`` on a tiny model with random weights, against the model itself."""

import pytest
import torch

import torch_ethosu
from torch_ethosu._support.sqnr import sqnr_db

transformers = pytest.importorskip("transformers")


def tiny():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        **{f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()},
        vocab_size=96,
        d_model=32,
        num_mel_bins=16,
        max_source_positions=50,
        max_target_positions=16,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        init_std=0.2,
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def clip(pitch):
    noise = torch.randn(12000, generator=torch.Generator().manual_seed(pitch))
    return 0.3 * torch.sin(torch.arange(12000) * pitch / 2546) + 0.01 * noise


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*matches nothing")
def test_the_decoder_follows_the_model_for_each_clip():
    model = tiny()
    whisper = torch_ethosu.compile_whisper(model, 12, map(clip, range(200, 7000, 600)))
    for samples in (clip(500), (clip(4000) * 32768).short()):
        new = whisper.tokens(samples)
        tokens = torch.tensor([[*whisper.prompt, *new][:12]])
        with torch.no_grad():
            want = model(whisper.features(samples), decoder_input_ids=tokens).logits[0]
        decode = whisper.compiled.methods["decode"]
        got = [decode(tokens[:, at : at + 1], torch.tensor([at])) for at in range(len(want))]
        assert sqnr_db(want, torch.cat(got)) > 20
        assert new == torch.cat(got).argmax(1).tolist()[: len(new)] != []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": []}, "empty"),
        ({"calibration": [torch.zeros(16001)]}, "at most 1"),
        ({"calibration": [torch.zeros(2, 100)]}, "one channel"),
        ({"calibration": ["clip.wav"]}, "array of samples"),
        ({"seconds": 2}, "window is 1"),
        ({"context_length": 17}, "from 2 to 16"),
        ({"language": "de"}, "only transcribes English"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    good = {"model": tiny(), "context_length": 8, "calibration": [clip(300)]}
    with pytest.raises((ValueError, TypeError), match=message):
        torch_ethosu.compile_whisper(**good | arguments)
