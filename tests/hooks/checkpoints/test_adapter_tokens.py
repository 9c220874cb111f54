"""An adapter folder's tokenizer, added tokens and chat template are part of the model."""

import json

import pytest
import torch

import lab
from tests import tiny
from tests.adapted import PROMPT, assert_scores, save_adapter, save_checkpoint, stock_logprobs
from tests.gpu import pretend

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OWN_TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"
NEW_ID = tiny.VOCABULARY


def prompt_text(model):
    return model.tokenizer.decode(list(model.tokenize("Hi").ids))


def grown_tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    return tokenizer


def resized(size, **settings):
    hf = tiny.hf_model(**settings)
    with torch.random.fork_rng():
        hf.resize_token_embeddings(size, mean_resizing=False)
    return hf


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": [NEW_ID]},
    ],
    ids=["frozen rows", "modules_to_save", "targeted", "trainable tokens"],
)
def test_added_tokens_load_as_they_were_trained(options, tied, tmp_path):
    checkpoint = save_checkpoint(tiny.hf_model(tie_word_embeddings=tied), tmp_path / "base")
    # The embedding is padded beyond the tokenizer, as `pad_to_multiple_of` leaves it.
    tuned = save_adapter(resized(NEW_ID + 4, tie_word_embeddings=tied), tmp_path / "lora", **options)
    tuned.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    grown_tokenizer().save_pretrained(tmp_path / "lora")
    generator_before = torch.get_rng_state()
    model = lab.load(checkpoint, tmp_path / "lora", device="cpu")
    assert torch.equal(torch.get_rng_state(), generator_before)
    assert NEW_ID in model.tokenize("a <new> word").ids
    prompt = [*PROMPT, NEW_ID]
    assert_scores(model, stock_logprobs(tuned, prompt=prompt), prompt=prompt)


def test_added_tokens_load_on_two_gpus(model_folder, tmp_path):
    expected = stock_logprobs(save_adapter(resized(NEW_ID + 1), tmp_path, modules_to_save=["embed_tokens", "lm_head"]))
    grown_tokenizer().save_pretrained(tmp_path)
    with pretend.gpus(2):
        assert_scores(lab.load(model_folder, tmp_path, "float32", "auto"), expected)


def test_a_vocabulary_without_its_settings_keeps_the_bases_special_tokens(model, model_folder, tmp_path):
    expected = stock_logprobs(save_adapter(tiny.hf_model(), tmp_path))
    tiny.tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    tuned = lab.load(model_folder, tmp_path, device="cpu")
    assert (tuned.tokenizer.eos_token, tuned.tokenize("Hi").ids) == ("</s>", model.tokenize("Hi").ids)
    assert_scores(model, expected, [lab.Adapter(tmp_path)])
    grown_tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(lab.InputError, match=r"tokenizer_config\.json is missing"):
        lab.load(model_folder, tmp_path, device="cpu")


def test_an_embedding_that_was_cut_to_its_tokenizer_loads(tmp_path):
    checkpoint = save_checkpoint(tiny.hf_model(vocab_size=NEW_ID + 12), tmp_path / "base")
    hf = resized(NEW_ID + 1, vocab_size=NEW_ID + 12)
    tuned = save_adapter(hf, tmp_path / "lora", modules_to_save=["embed_tokens", "lm_head"])
    grown_tokenizer().save_pretrained(tmp_path / "lora")
    assert_scores(lab.load(checkpoint, tmp_path / "lora", device="cpu"), stock_logprobs(tuned))


@pytest.mark.parametrize(
    ("saved", "cause"), [(None, "holds no embedding for it"), (["embed_tokens"], "does not hold the new rows")]
)
def test_added_tokens_whose_rows_were_not_saved_are_refused(saved, cause, model_folder, tmp_path):
    save_adapter(resized(NEW_ID + 1), tmp_path, modules_to_save=saved)
    grown_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(lab.InputError, match=cause):
        lab.load(model_folder, tmp_path, device="cpu")


def test_the_bases_tokenizer_with_a_padding_token_is_no_obstacle(model, model_folder, tmp_path):
    expected = stock_logprobs(save_adapter(tiny.hf_model(), tmp_path))
    tokenizer = tiny.tokenizer(template=None)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(tmp_path)
    tuned = lab.load(model_folder, tmp_path, device="cpu")
    assert prompt_text(tuned) == prompt_text(model)
    assert_scores(tuned, expected)
    assert_scores(model, expected, [lab.Adapter(tmp_path)])


@pytest.mark.parametrize(
    "saved_in", ["tokenizer", "chat_template.jinja", "chat_template.json", "tokenizer_config.json"]
)
def test_an_adapter_is_prompted_with_its_own_template(saved_in, model, model_folder, tmp_path):
    expected = stock_logprobs(save_adapter(tiny.hf_model(), tmp_path))
    if saved_in == "tokenizer":
        tiny.tokenizer(OWN_TEMPLATE).save_pretrained(tmp_path)
    elif saved_in.endswith(".json"):
        (tmp_path / saved_in).write_text(json.dumps({"chat_template": OWN_TEMPLATE}))
    else:
        (tmp_path / saved_in).write_text(OWN_TEMPLATE)
    assert prompt_text(lab.load(model_folder, tmp_path, device="cpu")) == "[Hi]>"
    with pytest.raises(lab.InputError, match="chat template of its own"):
        model.capture(["Hi"], edits=[lab.Adapter(tmp_path)])
    assert_scores(lab.Model(tiny.hf_model(), tiny.tokenizer(OWN_TEMPLATE)), expected, [lab.Adapter(tmp_path)])


def test_a_token_on_a_spare_row_is_used_whole_and_refused_for_one_row(tmp_path):
    checkpoint = save_checkpoint(tiny.hf_model(vocab_size=NEW_ID + 12), tmp_path / "base")
    adapter = tmp_path / "lora"
    save_adapter(tiny.hf_model(vocab_size=NEW_ID + 12), adapter)
    grown_tokenizer().save_pretrained(adapter)
    assert NEW_ID in lab.load(checkpoint, adapter, device="cpu").tokenize("<new>").ids
    with pytest.raises(lab.InputError, match="adds the token '<new>'"):
        lab.load(checkpoint, device="cpu").capture(["Hi"], edits=[lab.Adapter(adapter)])


def test_a_damaged_or_partial_tokenizer_is_named(model_folder, tmp_path):
    save_adapter(tiny.hf_model(), tmp_path)
    settings = {"added_tokens_decoder": {str(NEW_ID): {"content": "<new>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(lab.InputError, match=r"tokenizer\.json is missing"):
        lab.load(model_folder, tmp_path, device="cpu")
    (tmp_path / "tokenizer.json").write_text("cut short")
    with pytest.raises(lab.InputError, match=r"tokenizer of adapter .* cannot be read"):
        lab.load(model_folder, tmp_path, device="cpu")
