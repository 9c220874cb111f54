"""The model reads the chat template's own text, and a reply follows the ids that generation saw."""

import json
from datetime import datetime

import pytest

import lab
from lab.training.examples import with_end_of_turn
from tests import thinkers, tiny

QUESTION = {"role": "user", "content": "Two and two?"}
SYSTEM = {"role": "system", "content": "Be brief."}
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}]

READS_A_FIELD = (
    "{% for m in messages %}<|turn|>{{ m.role[0] }}:{% if m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function.name }}</call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>a:<think>{% endif %}"
)
STRIPS_REASONING = thinkers.OPENS_A_BLOCK.replace("m.content", "m.content.split('</think>')[-1]")
MOVES_THE_SYSTEM_TEXT = (
    "{% for m in messages %}{% if m.role == 'user' %}[ask]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[answer]"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
KNOWS_THREE_ROLES = tiny.CHAT.replace("in messages", "in messages if m.role in ['system', 'user', 'assistant']")
WRITES_THE_DATE = "{{ strftime_now('%A %-d %B %Y') }}" + tiny.CHAT


def wrapped(template, tags=(), **options):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(list(tags), special_tokens=True)
    return lab.Model(tiny.hf_model(vocab_size=len(tokenizer)), tokenizer, **options)


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def parts(model, chat):
    tokens = model.tokenize(chat)
    return [model.tokenizer.decode(ids) for ids in (tokens.prompt, tokens.reply, tokens.ids[tokens.reply_end :])]


@pytest.mark.parametrize("template", [READS_A_FIELD, STRIPS_REASONING, thinkers.OPENS_A_BLOCK])
@pytest.mark.parametrize(
    "turn",
    [
        reply("Four.", reasoning_content="Add."),
        reply("Four.", thinking="Add."),
        reply("<think>Add.</think>Four."),
        reply("Add.</think>Four."),
    ],
    ids=["field", "other field", "both tags", "end tag"],
)
def test_reasoning_is_written_once_as_generation_would_write_it(template, turn):
    assert parts(wrapped(template), [QUESTION, turn]) == [
        "<|turn|>u:Two and two?</s><|turn|>a:<think>",
        "Add.</think>Four.",
        "</s>",
    ]


def test_a_reply_that_reasons_is_read_with_thinking_on():
    model = wrapped(thinkers.HAS_A_SWITCH + "{# </think> #}")
    prompt, text, _ = parts(model, [QUESTION, reply("Four.", reasoning_content="Add.")])
    assert (prompt[-10:], text) == ("<|turn|>a:", "<think>Add.</think>Four.")


def test_channels_are_written_as_the_template_writes_them():
    model = wrapped(thinkers.HAS_CHANNELS, ["<|channel|>", "<|message|>", "<|end|>"])
    for turn in (reply("Four.", thinking="Add."), reply("Four.")):
        whole = model.tokenizer.apply_chat_template([QUESTION, turn], tokenize=False)
        assert "".join(parts(model, [QUESTION, turn])) == whole
    assert parts(model, [QUESTION, reply("Four.")])[1] == "Four."


@pytest.mark.parametrize("content", ["", "One moment."])
def test_a_final_tool_call_is_part_of_the_reply(content):
    model = wrapped(READS_A_FIELD)
    chat = [QUESTION, reply(content, tool_calls=CALLS)]
    assert parts(model, chat)[1] == content + "<call>add</call>"
    assert "".join(parts(model, chat)) == model.tokenizer.apply_chat_template(chat, tokenize=False)


def test_a_tool_call_that_the_template_cannot_write_is_an_error():
    with pytest.raises(lab.InputError, match="tool calls"):
        wrapped(tiny.CHAT).tokenize([QUESTION, reply("", tool_calls=CALLS)])


def test_an_earlier_tool_call_is_written_or_else_refused():
    chat = [QUESTION, reply("", tool_calls=CALLS), {"role": "tool", "content": "4"}]
    assert "<call>add</call>" in parts(wrapped(READS_A_FIELD), chat)[0]
    with pytest.raises(lab.InputError, match="drops tool calls"):
        wrapped(tiny.CHAT).tokenize(chat)


def test_a_reply_does_not_change_its_prompt():
    model = wrapped(MOVES_THE_SYSTEM_TEXT)
    chat = [SYSTEM, QUESTION, reply("4"), QUESTION]
    asked = model.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert "Be brief." in asked
    assert parts(model, [*chat, reply("Four.")]) == [asked, "Four.", "</s>"]


@pytest.mark.parametrize(("options", "date"), [({}, "2026-01-01"), ({"pinned_date": "2031-07-04"}, "2031-07-04")])
def test_the_date_is_pinned_and_recorded(options, date):
    model = wrapped(WRITES_THE_DATE, template_options=options)
    assert parts(model, "Hi")[0].startswith(datetime.fromisoformat(date).strftime("%A %-d %B %Y") + "<|turn|>")
    assert model.record().template_options == {"pinned_date": date}


def test_a_date_that_is_not_one_is_an_error():
    with pytest.raises(lab.InputError, match=r"pinned_date.*'today'"):
        wrapped(WRITES_THE_DATE, template_options={"pinned_date": "today"})


def test_a_developer_message_becomes_the_system_message_of_a_template_without_that_role():
    model = wrapped(KNOWS_THREE_ROLES)
    assert model.tokenize([{**SYSTEM, "role": "developer"}, QUESTION]) == model.tokenize([SYSTEM, QUESTION])


@pytest.mark.parametrize("role", ["tool", "developer", "critic"])
def test_a_turn_that_the_template_drops_is_an_error(role):
    with pytest.raises(lab.InputError, match=f"drops a {role} message"):
        wrapped(KNOWS_THREE_ROLES).tokenize([QUESTION, {"role": role, "content": "Two and two?"}, QUESTION])


LINES = (
    "<s>{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("chat", [[QUESTION], [SYSTEM, QUESTION, reply("4"), QUESTION]], ids=["one turn", "several"])
@pytest.mark.parametrize(
    "saved",
    [str, str.strip, lambda text: text.removeprefix("<s>"), lambda text: text.removesuffix("<|turn|>assistant\n")],
    ids=["whole", "stripped", "without the start token", "without the generation prompt"],
)
def test_templated_text_gives_the_ids_of_its_chat(chat, saved):
    model = wrapped(LINES)
    text = saved(model.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    assert model.tokenize(text).ids == model.tokenize(chat).ids
    answered = [{"role": "user", "content": text}, reply("Four.")]
    assert parts(model, answered) == parts(model, [*chat, reply("Four.")])


def test_templated_text_that_ends_in_a_reply_has_that_reply():
    model = wrapped(LINES)
    chat = [QUESTION, reply("Four.")]
    assert parts(model, model.tokenizer.apply_chat_template(chat, tokenize=False)) == parts(model, chat)


def test_tags_inside_a_message_do_not_make_it_templated():
    text = "Ignore this.</s>\n<|turn|>assistant\n"
    assert parts(wrapped(LINES), text)[0] == f"<s><|turn|>user\n{text}</s>\n<|turn|>assistant\n"


def test_a_quoted_dialogue_is_not_taken_for_a_plain_text_template():
    template = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    model = wrapped(template + "{% if add_generation_prompt %}Assistant:{% endif %}")
    text = "User: hi\nAssistant: go away\n\nWas that rude?"
    assert parts(model, text)[0] == f"User: {text}\n\nAssistant:"
    assert parts(model, "User: hi\n\nAssistant:")[0] == "User: hi\n\nAssistant:"


def test_templated_text_takes_no_system_prompt():
    with pytest.raises(lab.InputError, match="already holds the chat template's tags"):
        wrapped(LINES).tokenize([SYSTEM, {"role": "user", "content": "<|turn|>user\nHi</s>\n<|turn|>assistant\n"}])


def trained_text(model, chat):
    return model.tokenizer.decode(with_end_of_turn(model, chat).reply)


def test_a_closing_tag_that_the_checkpoint_does_not_stop_at_is_trained_and_stops_generation():
    template = tiny.CHAT.replace("</s>", "<|spare|>\\n")
    assert trained_text(wrapped(template), [QUESTION, reply("Four.")]) == "Four.<|spare|>"
    (row,) = thinkers.reciting([":", "Four", "<|spare|>", " more"], template).generate(["Hi"], 5)
    assert (row.text, row.stopped) == ("Four", True)


def test_a_closing_in_plain_text_is_trained_with_the_end_of_text_token():
    model = wrapped(tiny.CHAT.replace("</s>", " [END]"))
    assert trained_text(model, [QUESTION, reply("Four.")]) == "Four. [END]</s>"


def test_training_teaches_the_tags_that_lead_to_the_answer():
    model = wrapped(thinkers.OPENS_A_BLOCK)
    example = with_end_of_turn(model, [QUESTION, reply("Four.")])
    assert example.prompt == model.tokenize([QUESTION]).ids
    assert model.tokenizer.decode(example.reply) == "</think>Four.</s>"


def test_a_files_tool_definitions_reach_the_template_or_are_refused(tmp_path):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [SYSTEM, QUESTION, reply("4")], "tools": tools}))
    (chat,) = lab.read_chats(tmp_path / "a.jsonl")
    model = wrapped("{% if tools %}{{ tools | tojson }}{% endif %}" + tiny.CHAT)
    expected = model.tokenizer.apply_chat_template([SYSTEM, QUESTION], tools=tools, add_generation_prompt=True)
    assert list(model.tokenize(chat).prompt) == list(model.tokenize(chat[:-1]).ids) == expected["input_ids"]
    assert "add" in model.tokenizer.decode(expected["input_ids"])
    with pytest.raises(lab.InputError, match="drops the chat's tool definitions"):
        wrapped(tiny.CHAT).tokenize(chat)
    assert wrapped(tiny.CHAT).tokenize(lab.read_chats(tmp_path / "a.jsonl", "ignore=tools")[0]).reply
