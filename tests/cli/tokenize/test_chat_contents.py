"""Nothing that a record holds is lost or changed on its way through a chat template."""

import datetime
import json
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from ..support import contents, documents_in, origins_in, write_records, write_table
from .chat_models import (
    CHAT,
    EACH,
    MARKED,
    PROMPT,
    TEMPLATES,
    TOKENIZE,
    chat,
    learnt,
    write_model,
)

pytestmark = pytest.mark.slow


def template(content="m.content", arguments="c.function.arguments | tojson", start="", only=""):
    return (
        start + "{% for t in tools or [] %}Tool: {{ t.function | tojson }}.{% endfor %}"
        f"{{% for m in messages {only} %}}<|open|>{{{{ m.role }}}}\n{{{{ {content} }}}}"
        f"{{% for c in m.tool_calls or [] %}}{{{{ c.function.name }}}} {{{{ {arguments} }}}}"
        "{% endfor %}<|close|>" + PROMPT + "<|open|>assistant\n{% endif %}"
    )


# A thought has a turn of its own, and only in the last answer. A call ends with its own token.
CHANNELS = (
    EACH
    + "{% if m.thinking and loop.last %}<|open|>assistant notes<|body|>{{ m.thinking }}<|more|>"
    "{% endif %}<|open|>{{ m.role }}{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}"
    "<|body|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %} says<|body|>"
    "{{ m.content }}{{ '</s>' if loop.last and m.role == 'assistant' else '<|close|>' }}{% endif %}"
    + PROMPT
    + "<|open|>assistant{% endif %}"
)
BREST = {"name": "tide", "arguments": {"port": "Brest"}}
TIDE = {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}


def wrapped(function):
    return {"type": "function", "function": function}


def calling(*functions, **more):
    return {"role": "assistant", "content": "", "tool_calls": [*map(wrapped, functions)], **more}


def parts(role, *typed, **more):
    return {"role": role, "content": [{"type": t, "value": v} for t, v in typed], **more}


def texts_in(model, folder="out"):
    return [model.decode(ids) for ids in documents_in(folder)]


def test_every_layout_of_a_tool_call_gives_the_same_tokens(cli):
    model = write_model(template())
    question, result, answer = (
        *chat("Tide?"),
        {"role": "tool", "content": "High"},
        chat("", "So")[1],
    )
    as_string = BREST | {"arguments": '{"port":"Brest"}'}
    calls = [
        calling(BREST),
        calling(as_string),
        calling(BREST | {"arguments": json.dumps(as_string["arguments"])}),
        {"role": "assistant", "content": None, "function_call": as_string},
        {"role": "assistant", "tool_calls": json.dumps([BREST])},
        {"role": "assistant", "tool_calls": [{"name": "tide", "parameters": {"port": "Brest"}}]},
        {"from": "function_call", "value": json.dumps(BREST)},
        {"from": "function_call", "value": json.dumps([BREST])},
        parts("assistant", ("tool_call", json.dumps(BREST))),
    ]
    records = [{"messages": [question, c, result, answer], "tools": [wrapped(TIDE)]} for c in calls]
    records[1] |= {"tools": json.dumps([TIDE])}
    records[3] |= {"tools": None, "functions": [TIDE]}
    records[6]["messages"][2] = {"from": "observation", "value": "High"}
    write_records("in", records)
    cli.ok(*TOKENIZE)
    right = model.apply_chat_template(records[0]["messages"], tools=records[0]["tools"])
    assert documents_in("out") == [right["input_ids"]] * len(calls)
    assert learnt(model)[0] == ['tide {"port": "Brest"}<|close|>', "So<|close|>"]


def test_calls_with_a_role_of_their_own_join_the_answer_that_makes_them(cli):
    model = write_model(template())
    call = {"role": "tool_call", "content": json.dumps(BREST)}
    write_records("in", [{"messages": [*chat("Q", "Wait. "), call, call]}])
    cli.ok(*TOKENIZE)
    assert learnt(model) == [["Wait. " + 'tide {"port": "Brest"}' * 2 + "<|close|>"]]


@pytest.mark.parametrize("arguments", [BREST["arguments"], '{"port": "Brest"}'])
def test_a_template_that_wants_a_string_and_null_content_gets_them(cli, arguments):
    source = template("m.content or ''", "'' + c.function.arguments")
    model = write_model(source.replace("or [] %}{{ c.", "or [] if m.content is none %}{{ c."))
    write_records("in", [{"messages": [*chat("Q"), calling(BREST | {"arguments": arguments})]}])
    cli.ok(*TOKENIZE)
    assert learnt(model) == [['tide {"port": "Brest"}<|close|>']]


def test_a_table_invents_no_null_and_a_real_null_stays(cli):
    model = write_model(template())
    moon = {"name": "moon", "parameters": {"properties": {"day": {"type": "string"}}}}
    records = [
        {"messages": [*chat("Q"), calling(call)], "tools": [wrapped(tool)]}
        for call, tool in [(BREST, TIDE), ({"name": "moon", "arguments": {"day": "Mo"}}, moon)]
    ]
    write_records("in/a.jsonl", records)
    write_table("in/b.parquet", records)
    with_null = {"messages": [*chat("Q"), calling(BREST | {"arguments": {"port": None}})]}
    write_records("in/c.jsonl", [with_null])
    as_json = pyarrow.array([json.dumps(m) for m in with_null["messages"]], pyarrow.json_())
    column = pyarrow.ListArray.from_arrays([0, 2], as_json)
    pyarrow.parquet.write_table(pyarrow.table({"messages": column}), "in/d.parquet")
    cli.ok(*TOKENIZE)
    texts = texts_in(model)
    assert texts[:2] == texts[2:4] and "null" not in "".join(texts[:4])
    assert learnt(model)[4:] == [['tide {"port": null}<|close|>']] * 2


def test_chats_with_tools_get_the_template_for_tools(cli):
    model = write_model({"default": TEMPLATES["llama"], "tool_use": template()})
    records = [{"messages": chat("Q", "A")}, {"messages": chat("Q", "A"), "tools": [wrapped(TIDE)]}]
    write_records("in", records)
    cli.ok(*TOKENIZE)
    right = [model.apply_chat_template(r["messages"], tools=r.get("tools")) for r in records]
    assert documents_in("out") == [each["input_ids"] for each in right]
    assert learnt(model) == [["A<|close|>"]] * 2


@pytest.mark.parametrize(
    ("source", "record", "lost", "word"),
    [
        (
            template("m.content.split('</think>')[-1]"),
            {"messages": chat("3*4?", "<think>3</think>12")},  # the question has the thought too
            "the thought ('3') of message 2",
            "thoughts",
        ),
        (template(), {"messages": [*chat("Q"), CHAT[2] | {"reasoning": "Hm"}]}, "'Hm'", "thoughts"),
        (
            template(only="if m.role != 'developer'"),
            {"messages": [{"role": "developer", "content": "A"}, *chat("Q", "A")]},
            "message 1, which has the role developer",
            "text",
        ),
        (template("m.content[:50]"), {"messages": chat("Q" * 60, "A")}, "the text ('QQQ", "text"),
        (TEMPLATES["llama"], {"messages": chat("tide", "A"), "tools": [TIDE]}, "a tool (", "tools"),
        (TEMPLATES["llama"], {"messages": [*chat("Q"), calling(BREST)]}, "a tool call", "calls"),
        (CHANNELS, {"messages": [*chat("Q"), calling(BREST, BREST)]}, "a tool call", "calls"),
        (
            template(),
            {"messages": chat("Q", "A"), "chat_template_kwargs": {"persona": "A pirate"}},
            "does not read 'persona'",
            "keys",
        ),
    ],
    ids=["tags", "key", "role", "cut", "tool", "call", "second call", "argument"],
)
def test_what_a_template_leaves_out_is_an_error_with_choices(cli, source, record, lost, word):
    write_model(source)
    write_records("in", [{"messages": chat("Q", "A")}, record])
    error = cli.error(*TOKENIZE, "--skip-bad-records")
    assert "line 2" in error and lost in error and f"--allow dropped_{word}" in error
    assert "--skip" not in error and "--turns" not in error
    assert "Skipped 1" in cli.ok(*TOKENIZE, "--skip-unfit-chats", "--out", "fewer")
    if source != TEMPLATES["llama"] or word != "calls":
        assert "2 documents" in cli.ok(*TOKENIZE, "--allow", f"dropped_{word}")


def test_each_answer_can_be_a_document_with_the_past_as_the_model_will_see_it(cli):
    model = write_model(TEMPLATES["qwen"])
    messages = chat(
        "Q", "<think>a</think>A", "R", "<think>b</think>B", "S", "<think>c</think>C", "T"
    )
    messages[3]["weight"] = 0
    write_records("in", [{"messages": messages, "id": "x"}])
    error = cli.error(*TOKENIZE)
    assert "the thought ('a')" in error and "--turns each" in error and "--turns last" in error
    cli.ok(*TOKENIZE, "--turns", "each")
    right = model.apply_chat_template([messages[:2], messages[:6]])["input_ids"]
    assert documents_in("out") == right and origins_in("out") == [("in", 1, "x")] * 2
    assert learnt(model) == [["<think>a</think>A<|close|>"], ["<think>c</think>C<|close|>"]]
    assert "another --turns" in cli.error(*TOKENIZE, "--turns", "last")
    cli.ok(*TOKENIZE, "--turns", "last", "--out", "last")
    assert documents_in("last") == right[1:] and learnt(model, "last") == learnt(model)[1:]


THOUGHTS = [
    *({"role": "assistant", "content": "12", key: "3 4s"} for key in ("reasoning", "thinking")),
    {"role": "assistant", "content": "12", "reasoning_content": "3 4s", "reasoning": "3 4s"},
    {"role": "assistant", "content": "<think>\n3 4s\n</think>\n\n12"},
    parts("assistant", ("reasoning", "3 4s"), ("text", "1"), ("text", "2")),
]


@pytest.mark.parametrize(
    ("source", "right"),
    [
        (CHANNELS, " notes<|body|>3 4s<|more|><|open|>assistant says<|body|>12</s>"),
        (TEMPLATES["qwen"], "<think>\n3 4s\n</think>\n\n12<|close|>"),
        (
            template(
                "('<think>%s</think>' % (m.reasoning_content or '') if loop.last) ~ m.content"
            ),
            "<think>3 4s</think>12<|close|>",
        ),
    ],
    ids=["a turn of its own", "tags", "a key"],
)
def test_a_thought_in_any_form_goes_where_the_template_has_it(cli, source, right):
    model = write_model(source)
    write_records("in", [{"messages": [*chat("3*4?"), answer]} for answer in THOUGHTS])
    cli.ok(*TOKENIZE)
    assert learnt(model) == [[right]] * len(THOUGHTS)


def test_a_call_with_an_ending_of_its_own_has_loss_and_its_result_has_none(cli):
    model = write_model(CHANNELS)
    messages = [*chat("Q"), calling(BREST), {"role": "tool", "content": "High"}, CHAT[-1]]
    write_records("in", [{"messages": messages}])
    cli.ok(*TOKENIZE)
    assert learnt(model) == [[' to=tide<|body|>{"port": "Brest"}<|call|>', " says<|body|>Bye</s>"]]


def test_errors_name_the_switch_for_thoughts_and_where_marked_templates_are(cli):
    write_model(template("(m.thinking if enable_thinking and m.thinking) ~ m.content"))
    write_records("in", [{"messages": [*chat("Q"), THOUGHTS[1]]}])
    assert "--template-arg enable_thinking=true" in cli.error(*TOKENIZE)
    cli.ok(*TOKENIZE, "--template-arg", "enable_thinking=True")
    write_model(EACH + "{{ m.content }}{% endfor %}")
    assert "github.com/huggingface/trl" in cli.error(*TOKENIZE, "--out", "other")


def test_a_records_arguments_override_those_of_the_command(cli):
    model = write_model(template(start="{{ effort }} {{ 'on' if tidy else 'off' }} "))
    own = [None, {"effort": "<s>high", "unread": False}, '{"tidy": true}']
    write_records("in", [{"messages": chat("Q", "A"), "chat_template_kwargs": a} for a in own])
    given = ["--template-arg", "effort=low", "--template-arg", "tidy=False"]
    assert "takes no argument 'efort'" in cli.error(*TOKENIZE, "--template-arg", "efort=low")
    cli.ok(*TOKENIZE, *given)
    starts = [text.partition("<|open|>")[0] for text in texts_in(model)]
    assert starts == ["low off ", "<s>high off ", "low on "]
    assert model.bos_token_id not in documents_in("out")[1]
    assert "another --template-arg" in cli.error(*TOKENIZE, *given[:2])


def test_the_date_is_the_folders(cli):
    source = "  {% set form = '%-d %b %Y' %}\n{{ strftime_now(form) if strftime_now is defined }}"
    model = write_model(template(start=source))
    write_records("in", [{"messages": chat("Q", "A")}] * 2)
    before = datetime.date.today()
    cli.ok(*TOKENIZE, "--out", "now")
    days = {f"{day:%-d %b %Y}" for day in (before, datetime.date.today())}
    assert texts_in(model, "now")[0].partition("<")[0] in days
    cli.ok(*TOKENIZE, "--date", "2024-02-03", "--shard-bytes", 1)
    whole = contents("out")
    os.remove("out/shard-000001.bin")
    cli.ok(*TOKENIZE, "--shard-bytes", 1)
    assert contents("out") == whole and texts_in(model)[1].startswith("3 Feb 2024<|open|>")
    assert "another --date" in cli.error(*TOKENIZE, "--shard-bytes", 1, "--date", "2024-02-04")


@pytest.mark.parametrize("source", [TEMPLATES["smollm"], MARKED])
def test_every_flag_that_says_no_loss_is_honoured(cli, source):
    model = write_model(source)
    keys = ["weight", "loss_weight", "loss", "loss_mask", "train", "training"]
    keys += ["step_loss_mask", "trainable"]
    flags = [{key: value} for key in keys for value in (0, False, "False")] + [{"masked": True}]
    flags.append({"content": [{"type": "text", "text": "Five", "weight": 0}], "weight": 1})
    wrong, right = chat("Q", "Five"), chat("R", "Four")
    right[1] |= {"masked": False, "loss_weight": 1.0, "train": None}
    records = [{"messages": [wrong[0], wrong[1] | flag, *right]} for flag in flags]
    write_records("in", [*records, {"messages": wrong, "weight": 0}])
    assert "Left out 1 record" in cli.ok(*TOKENIZE)
    assert learnt(model) == [["Four<|close|>"]] * len(flags)


GOOD = {"messages": chat("Q", "A")}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [*chat("Q"), CHAT[2] | {"weight": 0.5}]}, "has the weight 0.5"),
        ({"messages": [*chat("Q"), CHAT[2] | {"train_detail": [{"train": 0}]}]}, "whole answers"),
        (GOOD | {"loss_weight": 2}, "the record has the loss_weight 2"),
        (GOOD | {"loss_mask": [0, 1]}, "'loss_mask', which would be dropped"),
        (GOOD | {"images": ["a.jpg"]}, "Only text can be trained on"),
        ({"messages": CHAT, "system": "Be long."}, "also a system message"),
        (GOOD | {"label": True}, "preferences, as 'label'"),
        (GOOD | {"label": 0}, "preferences, as 'label'"),
        ({"messages": [*chat("Q"), CHAT[2] | {"mask": True}]}, "'mask', which may say"),
        (GOOD | {"documents": [{"text": "D"}]}, "'documents', which would be dropped"),
        ({"prompt": "Add.", "input": "2, 3", "completion": "5"}, "'input', which is not a part"),
        ({"messages": chat("Q", "A", "R"), "completion": "B"}, "'completion', which is not"),
        ({"messages": chat("Q", "A", "R"), "response": "B"}, "'response', which is not"),
        ({"messages": chat("", "A")[1:], "question": "Q"}, "'question', which is not"),
        ({"prompt": "Q", "completion": "A", "history": "Long ago"}, "'history' ('Long ago')"),
        ({"text": "Q", "response": "A"}, "--prompt-key text --completion-key response"),
        (GOOD | {"chosen": "a", "rejected": "b"}, "preferences, as 'rejected'"),
        ({"prompt": "Q", "chosen": "a", "rejected": "b"}, "preferences"),
        ({"chosen_messages": CHAT, "rejected_messages": CHAT}, "preferences"),
        ({"question": "Q", "answer": "A"}, "--prompt-key and --completion-key"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "the role 'robot'"),
    ],
)
@pytest.mark.parametrize("save", [write_records, write_table])
def test_what_would_be_trained_wrongly_is_refused_without_a_harmful_cure(cli, save, record, cause):
    write_model(template())
    save("in.jsonl" if save is write_records else "in.parquet", [record])
    error = cli.error("tokenize", "in.*", *TOKENIZE[2:])
    assert cause in error and "--text-key" not in error and "--skip" not in error


def test_preferences_are_not_skipped_but_their_good_half_can_be_named(cli):
    model = write_model(template())
    write_records("in", [GOOD, {"messages": chat("Q", "Bad"), "label": False}])
    assert "preferences" in cli.error(*TOKENIZE, "--skip-bad-records", "--skip-unfit-chats")
    write_records("in", [{"chosen": chat("Q", "Good"), "rejected": chat("Q", "Bad")}])
    cli.ok(*TOKENIZE, "--records", "chat", "--text-key", "chosen")
    assert learnt(model) == [["Good<|close|>"]]


@pytest.mark.parametrize("prompt", ["Q", chat("Q")])
@pytest.mark.parametrize("chosen", ["Good", chat("", "Good")[1:]])
def test_chosen_answers_keep_their_questions(cli, prompt, chosen):
    model = write_model(template())
    write_records("in", [{"prompt": prompt, "chosen": chosen, "rejected": "Bad"}])
    if isinstance(chosen, list) or prompt == "Q":
        kind = "chat" if isinstance(chosen, list) else "text"
        error = cli.error(*TOKENIZE, "--records", kind, "--text-key", "chosen")
        assert "'prompt'" in error and "--prompt-key" in error
    keys = ["--prompt-key", "prompt", "--completion-key", "chosen"]
    cli.ok(*TOKENIZE, *keys, "--out", "good")
    assert documents_in("good") == [model.apply_chat_template(chat("Q", "Good"))["input_ids"]]
    write_records("in", [{"prompt": prompt, "chosen": chat("Q", "Good")}])
    assert "has the question too" in cli.error(*TOKENIZE, *keys, "--out", "twice")


@pytest.mark.parametrize("history", [[["Q", "A"]], chat("Q", "A")])
def test_named_columns_keep_their_history(cli, history):
    model = write_model(template())
    records = [{"query": "R", "label": "no", "history": history, "system": "S"}]
    write_records("in", [*records, {"query": "R", "label": []}])
    assert "Left out 1" in cli.ok(*TOKENIZE, "--prompt-key", "query", "--completion-key", "label")
    right = model.apply_chat_template(chat("Q", "A", "R", "no", system="S"))["input_ids"]
    assert documents_in("out") == [right] and learnt(model) == [["A<|close|>", "no<|close|>"]]


@pytest.mark.parametrize("content", ["", None])
@pytest.mark.parametrize("functions", [json.dumps([TIDE]), [TIDE]])
def test_calls_and_tools_that_a_message_holds_verbatim(cli, content, functions):
    question = chat("Q")[0] | {"functions": functions, "function_calls": "", "tools": "[]"}
    answer = {"role": "assistant", "content": content, "function_calls": "moon(day=1)"}
    write_records("in", [{"messages": [question, answer]}])
    write_model(template("m.content ~ (m.function_calls or '')"))
    assert "would leave out a tool (" in cli.error(*TOKENIZE)
    write_model(template("m.content ~ (m.functions or '')"))
    assert "would leave out a tool call" in cli.error(*TOKENIZE, "--out", "other")
    model = write_model(template("m.content ~ (m.functions or m.function_calls or '')"))
    cli.ok(*TOKENIZE, "--out", "both")
    assert learnt(model, "both") == [["moon(day=1)<|close|>"]]


def test_empty_marks_in_the_users_turns_belong_to_no_answer(cli):
    empty = "{% generation %}{% endgeneration %}"
    model = write_model(MARKED.replace("{% else %}", "{% else %}" + empty))
    write_records("in", [{"messages": chat("Q", "A", "R", "B")}])
    cli.ok(*TOKENIZE, "--turns", "last")
    assert learnt(model) == [["B<|close|>"]]


def test_alpaca_and_columns_of_questions_are_chats(cli):
    model = write_model(template())
    record = {"instruction": "Add.", "input": "2, 3", "output": "5"}
    records = [record, record | {"input": "", "system": "S", "history": [["Hi", "Ho"]]}]
    Path("in").mkdir()
    Path("in/a.json").write_text(json.dumps(records, indent=1))
    Path("in/b.csv").write_text("Instruction;Input;Output\r\nAdd.;2, 3;5\r\n;;\r\n", "utf-8-sig")
    Path("in/c.tsv").write_text('prompt\tcompletion\n"Add.\n2, 3"\t5\n')
    cli.ok(*TOKENIZE)
    chats = [chat("Add.\n2, 3", "5"), chat("Hi", "Ho", "Add.", "5", system="S")]
    right = model.apply_chat_template([*chats, chats[0], chats[0]])["input_ids"]
    assert documents_in("out") == right and learnt(model)[1] == ["Ho<|close|>", "5<|close|>"]
    Path("own.csv").write_text('task,data,reply\nAdd.,"2, 3",5\n')
    keys = ["--prompt-key", "task", "--prompt-key", "data", "--completion-key", "reply"]
    cli.ok("tokenize", "own.csv", *TOKENIZE[2:], "--out", "own", *keys)
    assert documents_in("own") == right[:1]


def test_workers_give_the_bytes_of_one(cli):
    write_model(TEMPLATES["qwen"])
    write_records("in", [{"messages": chat("Q" * 900, f"A{n}", "R", "B")} for n in range(600)])
    for workers in (1, 3):
        cli.ok(*TOKENIZE, "--out", workers, "--workers", workers, "--shard-bytes", "1e5")
    assert contents("1") == contents("3") and len(documents_in("3")) == 600
