"""From chats to ids and spans, and from ids to positions and masks."""

import pytest
import torch
from tokenizers import AddedToken
from transformers import AutoTokenizer

import lab
from tests import solo, tiny
from tests.hooks import watch

QUESTION = {"role": "user", "content": "Name a fruit."}
SYSTEM = {"role": "system", "content": "Be brief."}


def answered(reply):
    return [QUESTION, {"role": "assistant", "content": reply}]


def with_template(template, **options):
    return lab.Model(tiny.hf_model(), tiny.tokenizer(template), **options)


@pytest.fixture(scope="module")
def real_tokenizer():
    return AutoTokenizer.from_pretrained(tiny.SMOLLM)


@pytest.fixture(scope="module")
def real_words(real_tokenizer):
    """A tiny model behind SmolLM2's tokenizer."""
    hf = tiny.hf_model(vocab_size=len(real_tokenizer), pad_token_id=2, eos_token_id=2)
    return lab.Model(hf, real_tokenizer)


def test_positions_do_not_count_padding(wrap):
    hf, prompts = tiny.hf_model("gpt2"), [tiny.ids(length, length) for length in (3, 5, 9)]
    model = wrap(hf)
    captured, rows = model.capture(prompts, at="all"), model.generate(prompts, 5, layers=[2], at="all")
    for index, prompt in enumerate(prompts):
        reply = solo.greedy(hf, prompt, 5)
        assert rows[index].token_ids == reply
        solo.assert_close(captured[2][index], solo.forward(hf, prompt)[1][2])
        solo.assert_close(rows[index].activations[2], solo.forward(hf, prompt + reply)[1][2])


def test_a_real_token_with_the_pad_id_is_not_masked(wrap, real_words, real_tokenizer):
    hf, chats = real_words.hf_model, [[QUESTION], [*answered("A pear."), QUESTION]]
    model = wrap(hf, real_tokenizer)
    captured, rows = model.capture(chats, at="all"), model.generate(chats, 2, layers=[2], at="all")
    for index, chat in enumerate(chats):
        ids = real_tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert real_tokenizer.pad_token_id == 2 and 2 in ids
        expected = solo.forward(hf, ids + solo.greedy(hf, ids, 2, stop=2))[1][2]
        solo.assert_close(captured[2][index], expected[: len(ids)])
        solo.assert_close(rows[index].activations[2], expected)


@pytest.mark.parametrize(
    ("template", "text"),
    [("<s>" + tiny.CHAT, "Hi"), (None, "Hi"), (None, "<s>Hi")],
    ids=["template", "plain", "written"],
)
def test_every_method_feeds_exactly_one_start_token(template, text, wrap):
    hf = tiny.hf_model()
    model, fed = wrap(hf, tiny.tokenizer(template, adds_start=True)), []
    hf.get_input_embeddings().register_forward_pre_hook(
        watch.observer(lambda _, args: fed.append(args[0].flatten().tolist()))
    )
    model.capture([text])
    model.generate([text], 1)
    model.logprobs([text], ["Hello"])
    model.logprobs([text], [[5, 6]])
    model.usual_norms([text])
    assert [(ids[0], ids.count(tiny.START)) for ids in fed] == [(tiny.START, 1)] * 5


def test_a_reply_that_would_merge_with_the_prompts_end_is_tokenised_apart(real_words, real_tokenizer):
    chat = answered("\n\nA pear.")
    asked = real_tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]
    assert real_tokenizer.apply_chat_template(chat)["input_ids"][: len(asked)] != asked
    tokens = real_words.tokenize(chat)
    assert list(tokens.prompt) == asked
    assert real_tokenizer.decode(tokens.reply) == "\n\nA pear."
    assert real_tokenizer.decode(tokens.ids) == real_tokenizer.apply_chat_template(chat, tokenize=False)


def test_a_merged_token_joins_the_reply_where_cutting_it_would_change_the_text():
    tokenizer = tiny.tokenizer()
    # As with SentencePiece, text that is tokenised by itself gains a leading space.
    tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    tokenizer.add_tokens([AddedToken(":A", normalized=False)])
    tokens = lab.Model(tiny.hf_model(vocab_size=len(tokenizer)), tokenizer).tokenize(answered("A"))
    assert tokenizer.decode(tokens.reply) == ":A"


@pytest.mark.parametrize("reply", ["A pear.", " A pear ", "Name a fruit.", "assistant", "梨 🍐", "1.\n2.\n"])
def test_spans_decode_to_their_parts(reply, real_words, real_tokenizer):
    tokens, decode = real_words.tokenize([SYSTEM, *answered("A fig."), *answered(reply)]), real_tokenizer.decode
    assert decode(tokens.reply) == reply
    assert decode(tokens.ids[: tokens.system_end]) == "<|im_start|>system\nBe brief.<|im_end|>\n"
    assert decode(tokens.ids[tokens.reply_end :]) == "<|im_end|>\n"


@pytest.mark.parametrize("chat", [answered(""), [QUESTION]], ids=["empty", "absent"])
def test_reading_or_scoring_an_empty_reply_is_an_error(chat, real_words):
    for at in ("mean_response", "last_response"):
        with pytest.raises(lab.InputError, match=r"prompt 2 of 2.*empty"):
            real_words.capture([answered("A pear."), chat], at=at)
    with pytest.raises(lab.InputError, match=r"prompt 1 of 1.*empty"):
        real_words.logprobs([chat])


THINKING = (
    "{% for m in messages %}<|turn|>{{ m.role[0] }}:"
    "{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>a:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def test_an_inserted_think_block_lies_outside_the_reply():
    model = with_template(THINKING)
    tokens = model.tokenize(answered("A pear."))
    assert model.tokenizer.decode(tokens.reply) == "A pear."
    assert model.tokenizer.decode(tokens.prompt).endswith("a:<think></think>")


@pytest.mark.parametrize(
    ("options", "end", "recorded"),
    [
        ({}, "a:<think></think>", {"enable_thinking": False}),
        ({"enable_thinking": True}, "a:", {"enable_thinking": True}),
        ({"enable_thinking": None}, "a:", {"enable_thinking": None}),
    ],
    ids=["off by default", "on", "left to the template"],
)
def test_template_options_reach_the_template_and_the_record(options, end, recorded):
    model = with_template(THINKING, template_options=options)
    assert model.tokenizer.decode(model.tokenize("Hi").ids).endswith(end)
    assert model.record().template_options == recorded


RAISES = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + tiny.CHAT
DROPS = tiny.CHAT.replace("in messages", "in messages if m.role != 'system'")


@pytest.mark.parametrize("template", [RAISES, DROPS], ids=["raises", "drops"])
@pytest.mark.parametrize("system", ["Be brief.", "fruit"], ids=["new words", "words of the question"])
def test_without_a_system_role_its_text_opens_the_user_turn(template, system):
    model = with_template(template)
    tokens = model.tokenize([{"role": "system", "content": system}, QUESTION])
    assert model.tokenizer.decode(tokens.ids) == f"<|turn|>u:{system}\n\nName a fruit.</s><|turn|>a:"
    assert model.tokenizer.decode(tokens.ids[: tokens.system_end]) == f"<|turn|>u:{system}"


@pytest.mark.parametrize(
    "chat",
    [[SYSTEM], [QUESTION, SYSTEM, QUESTION], [QUESTION, {"role": "system", "content": "fruit"}, QUESTION]],
    ids=["alone", "midway", "midway in words of the question"],
)
def test_a_system_message_that_cannot_reach_the_ids_is_an_error(chat):
    with pytest.raises(lab.InputError, match="system"):
        with_template(DROPS).tokenize(chat)


def test_ids_are_used_as_they_are_whatever_holds_them(model):
    ids = [tiny.STOP, 5, tiny.START]
    with watch.outputs_of(model.hf_model.get_input_embeddings()) as seen:
        for prompt in (ids, tuple(ids), torch.tensor(ids), torch.tensor(ids).numpy()):
            model.capture([prompt])
    assert torch.equal(torch.stack(seen), model.hf_model.get_input_embeddings().weight[ids].expand(4, -1, -1))
