"""``compile_language_model`` on tiny models with random weights, against the models themselves."""

import copy
import sys

import pytest
import torch

import torch_ethosu
from torch_ethosu._huggingface import job
from torch_ethosu._huggingface.decoder import calls_for
from torch_ethosu._support.sqnr import sqnr_db

transformers = pytest.importorskip("transformers")

VOCABULARY, CONTEXT = 96, 24
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 3,
    "initializer_range": 0.15,
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 5},
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 2.0, **WINDOWS},
    "gemma3_text": {"head_dim": 8, **WINDOWS},
    "phi": {},
    "phi3": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.15},
}


def tiny(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **SIZES | ARCHITECTURES.get(kind, {}) | changes
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def texts(count, length, seed):
    random = torch.Generator().manual_seed(seed)
    return torch.randint(4, VOCABULARY, (count, length), generator=random).tolist()


def compiled(model, **options):
    options = {"prefill_length": 4} | options
    return torch_ethosu.compile_language_model(model, CONTEXT, texts(12, 20, seed=0), **options)


def float_logits(model, prefix, tokens):
    with torch.no_grad():
        return model(torch.tensor([[*prefix, *tokens]])).logits[0, len(prefix) :]


def check(model, program, least_db=20):
    """Compares both methods with the model, on a new text that fills the context."""
    (tokens,) = texts(1, CONTEXT - len(program.prefix), seed=1)
    want = float_logits(model, program.prefix, tokens)
    assert sqnr_db(want, program.logits(tokens)) > least_db

    program.logits(tokens[::-1])  # which leaves other rows in the cache
    got, rows = [], []
    for start, end in ((0, 10), *((end - 4, end) for end in range(11, len(tokens)))):
        for name, (some, positions) in calls_for(tokens[start:end], len(program.prefix) + start, 4):
            got.append(program.compiled.methods[name](some, positions))
            rows.append(int(positions[-1]) - len(program.prefix))
    assert rows[:4] == [3, 7, 9, 10]
    assert sqnr_db(want[rows], torch.cat(got)) > least_db
    last = torch.tensor([tokens[-1:]]), torch.tensor([CONTEXT - 1])
    assert sqnr_db(want[-1:], program.compiled.methods["decode"](*last)) > least_db - 5


def word_tokenizer():
    """A tokenizer with a chat template, whose words are w4, w5 and so on."""
    tokenizers = pytest.importorskip("tokenizers")
    words = ["<unk>", "<s>", "</s>", "<pad>", *(f"w{i}" for i in range(4, VOCABULARY))]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "<s> {{ messages[0].content }} w4 {{ messages[1].content }} w5"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.fixture(scope="module")
def chat():
    """A Llama with one layer, a copy of it from before the compile, and its program."""
    model = tiny("llama", num_hidden_layers=1)
    before = copy.deepcopy(model)
    return model, before, compiled(model, tokenizer=word_tokenizer(), system_prompt="w9 w8")


@pytest.fixture
def in_float(monkeypatch):
    """Stops before ``compile``: the result's ``compiled`` is the float module that it would get."""
    monkeypatch.setattr(job.Job, "compile", lambda self, module, calls: module)


def test_both_methods_follow_the_model(chat):
    model, _, program = chat
    assert program.prefix == (1, 9, 8, 4)
    check(model, program)
    reports = program.compiled.report(accuracy="none").methods
    assert not any(report.fallbacks for report in reports.values())
    assert program.tokens_per_second == pytest.approx(1e9 / reports["decode"].cycles)


def test_the_callers_model_is_left_alone(chat):
    model, before, _ = chat
    assert repr(model) == repr(before)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(float_logits(model, [], [5, 6]), float_logits(before, [], [5, 6]))


@pytest.mark.parametrize("length", [1, 4, 7])
def test_each_generated_token_is_about_the_models_likeliest(chat, length):
    model, _, program = chat
    (prompt,) = texts(1, length, seed=2)
    new = program.generate(prompt, 6)
    want = float_logits(model, program.prefix, prompt + new)[length - 1 : -1]
    assert len(new) == 6
    assert (want.amax(1) - want[range(6), new]).max() < 0.15 * want.std()


def test_text_goes_through_the_chat_template(chat):
    program = chat[2]
    tokens = program.generate([20, 21, 5], 4)
    assert program.generate("w20 w21", 4) == " ".join(f"w{token}" for token in tokens)


def test_generation_stops_at_the_end_of_the_text_or_of_the_context(chat, monkeypatch):
    program = chat[2]
    monkeypatch.setattr(program, "_eos", set())
    new = program.generate([7] * 17)
    assert len(new) == CONTEXT - len(program.prefix) - 17 + 1
    monkeypatch.setattr(program, "_eos", {new[2]})
    assert program.generate([7] * 17) == new[: new.index(new[2])]


def test_sampling_repeats_with_its_seed(chat):
    def draw(**options):
        return chat[2].generate([7, 8], 5, temperature=2.0, **options)

    assert draw(seed=1) == draw(seed=1) != draw(seed=2)
    assert draw(top_k=1) == chat[2].generate([7, 8], 5)


def test_two_texts_cannot_share_the_cache(chat):
    first = chat[2].stream([7, 8])
    next(first)
    chat[2].generate([9], 1)
    with pytest.raises(RuntimeError, match="another text"):
        next(first)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([5] * 21, {}, "room for 20"),
        ([VOCABULARY], {}, "vocabulary"),
        ([0.5], {}, "integers"),
        ([[4], [5]], {}, "one row"),
        ([5], {"max_new_tokens": 0}, "max_new_tokens"),
        ([5], {"temperature": float("nan")}, "temperature"),
    ],
)
def test_bad_prompts_are_refused(chat, prompt, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        chat[2].generate(prompt, **options)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "qwen3"])
def test_the_smoothed_module_computes_what_the_model_does(kind, in_float):
    model = tiny(kind)
    module, (tokens,) = compiled(model).compiled, texts(1, 12, seed=1)
    got = [module.decode(torch.tensor([[x]]), torch.tensor([1 + i])) for i, x in enumerate(tokens)]
    torch.testing.assert_close(torch.cat(got), float_logits(model, [1], tokens), rtol=0, atol=1e-4)


def test_tied_embeddings_are_stored_once(tmp_path):
    rows, width = 6001, 64
    model = tiny(
        "llama", num_hidden_layers=1, vocab_size=rows, hidden_size=width, tie_word_embeddings=True
    )
    program = compiled(model)
    check(model, program)
    assert 1 < program.compiled.save_library(tmp_path / "library").constants / (rows * width) < 1.7


@pytest.mark.parametrize(
    ("options", "is_tied"),
    [
        ({}, True),
        ({"tie_embeddings": False}, False),
        ({"memory_mode": "Dedicated_Sram_384KB"}, False),
        ({"memory_mode": "Dedicated_Sram_384KB", "tie_embeddings": True}, True),
        ({"target": "ethos-u55-128"}, False),
    ],
)
def test_embeddings_are_tied_where_that_costs_no_cycles(options, is_tied, monkeypatch):
    monkeypatch.setattr(job, "compile", lambda module, **_: module)
    model = tiny("gemma", num_hidden_layers=1)  # which multiplies its embeddings by a factor
    module, tokens = compiled(model, **options).compiled, torch.arange(VOCABULARY)[None]
    ours, head = module.model.get_input_embeddings(), module.model.lm_head.weight
    assert torch.allclose(ours.weight, head / head.abs().amax(1, True).clamp_min(1e-30)) == is_tied
    assert sqnr_db(model.get_input_embeddings()(tokens).detach(), ours(tokens)) > 40


class Spiky(torch.nn.Module):
    """Makes a few values of every channel far larger than the rest."""

    def forward(self, x):
        return x + 3000 * (x - 2.2).relu()


def test_an_input_that_smoothing_cannot_help_gets_16_bits(in_float):
    model = tiny("llama")
    gated = model.model.layers[0].mlp
    gated.act_fn = Spiky()
    gated.register_forward_hook(lambda module, args, result: result.tanh())
    wide = compiled(model).wide_layers
    assert "model.layers.0.mlp.down_proj" in wide
    assert "model.layers.1.mlp.down_proj" not in wide


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("mamba", {}, "MambaForCausalLM .*attention"),
        ("mixtral", {}, "MixtralForCausalLM .*mixture of experts"),
        ("bloom", {}, "BloomForCausalLM .*AttentionInterface"),
        ("bert", {}, "BertLMHeadModel .*logits differ"),
    ],
)
def test_other_architectures_are_refused_by_name(kind, changes, cause):
    with pytest.raises(NotImplementedError, match=cause):
        compiled(tiny(kind, **changes))


def test_state_that_the_config_does_not_show_is_found():
    model = tiny("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, y: y + 0.05 * y.cumsum(1))
    with pytest.raises(NotImplementedError, match="logits differ"):
        compiled(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"context_length": 65}, "64 positions"),
        ({"context_length": 2}, "no room"),
        ({"context_length": 8.0}, "whole number"),
        ({"calibration": []}, "empty"),
        ({"calibration": None}, "must be text"),
        ({"calibration": "some text"}, "needs a tokenizer"),
        ({"system_prompt": "Be brief."}, "chat template"),
        ({"system_prompt": "Be brief.", "prefix": [1]}, "not both"),
        ({"activation_bits": 4}, "8 or 16"),
        ({"tie_embeddings": True}, "weights of its own"),
        ({"tie_embeddings": True, "target": "ethos-u55-128"}, "needs an Ethos-U85"),
        ({"target": "ethos-u99"}, "unknown target"),
        ({"model": torch.nn.Linear(2, 2)}, "transformers model"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    good = {"model": tiny("llama"), "context_length": 8, "calibration": [[4, 5]]}
    with pytest.raises((ValueError, TypeError), match=message):
        torch_ethosu.compile_language_model(**good | arguments)


@pytest.mark.parametrize("name", ["compile_language_model", "compile_whisper"])
def test_without_transformers_the_error_says_what_to_install(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"torch-ethosu\[huggingface\]"):
        getattr(torch_ethosu, name)("some/model", 16, ["text"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architectures(kind):
    model = tiny(kind)
    program = compiled(model)
    check(model, program)
    reports = program.compiled.report(accuracy="none").methods
    assert not any(report.fallbacks for report in reports.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "least_db"),
    [
        ({"target": "ethos-u55-128"}, 20),
        ({"activation_bits": 16, "output_dtype": torch.int16}, 28),
        ({"plain_calibration": True, "prefix": []}, 15),
    ],
)
def test_options(options, least_db):
    model = tiny("llama", num_hidden_layers=1)
    check(model, compiled(model, **options), least_db)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "bits"), [(6001, 16), (70001, 8), (70001, 16)])
def test_a_tied_head_takes_16_bits_and_any_vocabulary(rows, bits, tmp_path):
    model = tiny("llama", num_hidden_layers=1, vocab_size=rows, tie_word_embeddings=True)
    tied, apart = (compiled(model, activation_bits=bits, tie_embeddings=x) for x in (True, False))
    check(model, tied, 28 if bits == 16 else 20)
    tokens = [rows - 1, rows // 2, 5]
    assert sqnr_db(float_logits(model, tied.prefix, tokens), tied.logits(tokens)) > 20
    sizes = [x.compiled.save_library(tmp_path / str(i)) for i, x in enumerate((tied, apart))]
    assert sizes[1].constants - sizes[0].constants > 0.8 * rows * 32


@pytest.mark.slow
def test_a_huge_first_token_and_uneven_channels_cost_no_accuracy(tmp_path):
    model = tiny("llama", num_hidden_layers=1)
    with torch.no_grad():
        model.model.embed_tokens.weight[1, 0] = 100
        attention, layer = model.model.layers[0].self_attn, model.model.layers[0]
        layer.input_layernorm.weight[5] *= 200
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            projection.weight[:, 5] /= 200
    model.save_pretrained(tmp_path)
    check(model, compiled(tmp_path))
