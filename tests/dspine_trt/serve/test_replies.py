import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspine_trt.serve.openai.replies import Reply
from dspine_trt.serve.openai.tools import Tools

ARGUMENTS = {"text": 'a </tool_call> "b"'}
CALL = f"<tool_call>\n{json.dumps({'name': 'say', 'arguments': ARGUMENTS})}\n</tool_call>"
TOOLS = Tools([], required=False, several=True)


def parse(pieces, reasoning="possible", tools=TOOLS):
    reply = Reply(reasoning, tools)
    deltas = [*(reply.feed(piece, last=False) for piece in pieces), reply.feed("", last=True)]
    calls = [json.loads(call["function"]["arguments"]) for delta in deltas for call in delta.get("tool_calls", ())]
    return *("".join(delta.get(name, "") for delta in deltas) for name in ("reasoning_content", "content")), calls


@pytest.mark.parametrize("cut", [lambda text: [text], list], ids=["whole", "by character"])
@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("\n a <b>\n", ("", "\n a <b>\n", [])),
        ("<think>\nHm.\n</think>\n\nYes <think>", ("Hm.", "Yes <think>", [])),
        ("<think>\nCut <tool_call> </thi", ("Cut <tool_call> </thi", "", [])),
        (f"<think>a</think>\n\nWait.\n{CALL}\n{CALL}", ("a", "Wait.", [ARGUMENTS, ARGUMENTS])),
        (CALL[:-3], ("", CALL[:-3], [])),
        (f"<tool_call>[1]</tool_call>{CALL}", ("", "<tool_call>[1]</tool_call>", [ARGUMENTS])),
    ],
)
def test_reasoning_content_and_calls_are_told_apart(cut, text, parsed):
    assert parse(cut(text)) == parsed


def test_a_tagged_call_takes_its_types_from_the_schema():
    kinds = {"code": "string", "count": "integer", "loud": "boolean", "tags": "array"}
    tools = Tools(
        [{"name": "say", "parameters": {"properties": {k: {"type": x} for k, x in kinds.items()}}}], False, True
    )
    values = {"code": "007\n x", "count": "7", "loud": "True", "tags": '["a"]', "other": "1"}
    body = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    call = f"<tool_call>\n<function=say>\n{body}</function>\n</tool_call>"
    assert parse(call, tools=tools) == ("", "", [values | {"count": 7, "loud": True, "tags": ["a"]}])
    assert parse([broken := call.replace("</parameter>\n</f", "</f")], tools=tools) == ("", broken, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["null", "string"]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "string"}, "null", "null"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"$ref": "#/$defs/point"}, '{"x": 1}', {"x": 1}),
    ],
)
def test_a_bare_value_is_text_wherever_the_schema_allows_text(schema, text, value):
    tools = Tools([{"name": "f", "parameters": {"properties": {"a": schema}}}], False, True)
    assert tools.read_tagged(f"<function=f><parameter=a>{text}</parameter></function>")["arguments"] == {"a": value}


def test_only_what_was_asked_for_is_parsed():
    assert parse([f"<think>{CALL}"], "over", None) == ("", f"<think>{CALL}", [])
    assert parse(["\nHm</think>Yes"], "open") == ("Hm", "Yes", [])
    assert parse([CALL, CALL], tools=Tools([], required=False, several=False))[2] == [ARGUMENTS]


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "\n", " ", "a", "<", '"', "<tool_call>", "</tool_call>", CALL]))
)
def test_how_the_text_is_cut_changes_nothing(parts):
    assert parse(parts) == parse(["".join(parts)]) == parse("".join(parts))
