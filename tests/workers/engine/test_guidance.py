import json
import math
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.guided_samplers import samplers_for
from moeray.workers.engine.messages import Guidance, Request, Sampling
from moeray.workers.errors import UserError
from tests.support.text import EOS, TURN, make_tokenizer

TOKENIZER = make_tokenizer()
TOKENIZER.add_tokens(["<think>", "</think>", "<call>"])
SIZE = TOKENIZER.get_vocab_size() + 7  # models pad their vocabularies
STOP, OTHER_STOP, THINK, THOUGHT, CALL = map(
    TOKENIZER.token_to_id, (EOS, TURN, "<think>", "</think>", "<call>")
)
SCHEMA = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "maxLength": 6},
        "tag": {"const": f"<think>{EOS}"},
        "sizes": {"type": "array", "items": {"enum": [1, 22, None]}, "maxItems": 3},
    },
    "required": ["word", "tag"],
    "additionalProperties": False,
}
JSON = f"start: %json {json.dumps(SCHEMA | {'x-guidance': {'whitespace_flexible': False}})}"
YES = r'start: /\n/? "yes"'


@pytest.fixture(scope="module")
def samplers():
    stops = frozenset([STOP, OTHER_STOP])
    return samplers_for(Vocabulary(TOKENIZER.to_str(), None, {}, (), stops, {}), SIZE)


def request(grammar=None, opening="answering", budget=None, **sampling):
    guidance = Guidance(grammar, opening, budget, THINK, [THOUGHT], [CALL])
    return Request("r", [5], Sampling(**sampling), None, [STOP, OTHER_STOP], guidance=guidance)


def reply(samplers, request, wishes=(), limit=200):
    """From random logits, except that the model much prefers `wishes`, in turn."""
    sampler, tokens = samplers(request), list(request.generated)
    while len(tokens) < limit and not set(tokens[-1:]) & set(request.stop_tokens):
        at = len(tokens)
        logits = np.random.default_rng([request.sampling.seed, at]).normal(size=SIZE)
        logits[list(wishes[at : at + 1])] = 100
        tokens.append(sampler.choose(logits.astype(np.float32), at))
    return tokens


def ids(text):
    return TOKENIZER.encode(text).ids


def text(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("filters", [{}, {"temperature": 0}, {"top_k": 40, "top_p": 0.9}])
def test_any_logits_give_a_valid_answer_and_then_a_stop(samplers, filters):
    for seed in range(30):
        *answer, last = reply(samplers, request(JSON, seed=seed, **filters))
        jsonschema.validate(json.loads(text(answer)), SCHEMA)
        assert last in (STOP, OTHER_STOP) and not {THINK, STOP} & set(answer)


def test_any_stop_token_may_end_an_answer_that_could_go_on(samplers):
    wishes = [OTHER_STOP, *ids("1"), OTHER_STOP]
    tokens = reply(samplers, request("start: /[0-9]+/"), wishes)
    assert text(tokens[:1]).isdigit() and tokens[1:] == wishes[1:]


@pytest.mark.parametrize(("opening", "lead"), [("thinking", ""), ("free", "\n<think>")])
def test_the_grammar_waits_for_the_end_of_a_thought(samplers, opening, lead):
    wished = f"{lead}the fox</think>\n"
    assert text(reply(samplers, request(YES, opening), ids(wished))[:-1]) == wished + "yes"


def test_a_thought_may_be_left_out_but_not_begun_in_the_answer(samplers):
    wishes = [*ids("1"), THINK]
    assert text(reply(samplers, request("start: /[0-9]{2}/", "free"), wishes)[:-1]).isdigit()


def test_an_end_that_is_spelled_out_ends_the_thought(samplers):
    wishes = ids("fox</") + ids("think>")
    assert text(reply(samplers, request('start: "yes"', "thinking"), wishes)[:-1]).endswith(">yes")


def test_a_thought_cannot_take_the_place_of_an_answer_that_is_owed(samplers):
    tokens = reply(samplers, request(YES, "thinking", 3), [STOP, CALL, OTHER_STOP])
    assert tokens[3] == THOUGHT and not {STOP, OTHER_STOP, CALL} & set(tokens[:3])


@pytest.mark.parametrize("budget", [0, 1, 5])
@pytest.mark.parametrize("end", [[THOUGHT], ids("</") + ids("think>")])
def test_a_spent_budget_ends_the_thought_and_leaves_the_answer_free(samplers, budget, end):
    asked, fox = request(None, "free", budget), ids(" fox")
    asked = replace(asked, guidance=replace(asked.guidance, thought_end=end))
    tokens = reply(samplers, asked, [THINK, *fox * 30], limit=30)
    assert tokens == [THINK, *fox * budget, *end, *fox * 30][:30]


@pytest.mark.parametrize("way_out", [THOUGHT, CALL])
def test_the_budget_does_not_cut_into_what_follows_a_thought(samplers, way_out):
    wishes = [*ids(" fox"), way_out, *ids(" dog") * 5, STOP]
    assert reply(samplers, request(None, "thinking", 3), wishes) == wishes


def test_a_stream_resumed_at_any_token_goes_on_the_same(samplers):
    asked = request(JSON, "free", 4, seed=3)
    whole = reply(samplers, asked, [THINK])
    for cut in range(len(whole)):
        assert reply(samplers, replace(asked, generated=whole[:cut]), [THINK]) == whole


def test_a_grammar_outranks_a_ban(samplers):
    bans = [(token, -math.inf) for token in range(SIZE)]
    assert text(reply(samplers, request('start: "yes"', logit_bias=bans))[:-1]) == "yes"


def test_a_grammar_that_breaks_down_ends_the_reply_and_says_why(samplers):

    sampler = samplers(request("start: /[0-9]/ /[0-9]/ loop\nloop: loop"))
    logits = np.zeros(SIZE, np.float32)
    assert sampler.failure is None
    assert [sampler.choose(logits, at) for at in range(3)][-1] in (STOP, OTHER_STOP)
    assert "could not be held" in sampler.failure


def test_a_long_chain_of_references_does_not_overflow_the_stack(samplers):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(5000)}
    schema = {"$defs": links | {"d5000": {}}, "type": "array", "$ref": "#/$defs/d0"}
    wishes = [*ids("[[1]]"), STOP]
    assert reply(samplers, request(f"start: %json {json.dumps(schema)}"), wishes) == wishes


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (request('start: %json {"type": "array", "uniqueItems": true}'), "uniqueItems"),
        (request('start: %json {"$ref": "#"}'), "cannot be enforced"),
        (replace(request(YES), stop_tokens=()), "ignore_eos"),
        (replace(request(YES), generated=ids("no")), "could not be held"),
        (request(budget=-1), "negative"),
        (request(logit_bias=[(SIZE, 1)]), "logit_bias"),
        (request(logit_bias=[(-1, 1)]), "logit_bias"),
    ],
)
def test_what_cannot_be_done_is_refused_at_once(samplers, asked, cause):
    with pytest.raises(UserError, match=cause):
        samplers(asked)
