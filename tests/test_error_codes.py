"""The table of error codes against the codes that the source uses."""

import ast
import re
from pathlib import Path

import grpc

from tunerd_proto import error_codes
from tunerd_proto.error_codes import ERROR_CODES, KINDS, kind_of
from tunerd_proto.text import describe
from tunerd_proto.v1 import Problem

ROOT = Path(__file__).parents[1]
SOURCE = [path for folder in ("client", "proto", "server", "trainer") for path in (ROOT / folder).rglob("*.py")]


def test_the_table_lists_each_code_of_the_source_once_and_no_other():
    trees = (ast.parse(path.read_text()) for path in SOURCE if not path.samefile(error_codes.__file__))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    given = set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if ast.unparse(call.func) in ("Problem", "Rule", "fixable", "problem_from", "refusal", "_refusal"):
            for argument in [*call.args, *(keyword.value for keyword in call.keywords)]:
                given.update(re.findall(r"^'([A-Z][A-Z_0-9]+)'", ast.unparse(argument)))

    assert len(given) > 100
    assert not given - set(ERROR_CODES), "Add these to the table."
    assert not set(ERROR_CODES) - strings, "Nothing raises these."
    assert sum(len(codes.split()) for codes in KINDS.values()) == len(ERROR_CODES)
    assert {kind.status for kind in KINDS} <= set(grpc.StatusCode.__members__)


def test_a_retry_is_advised_only_if_it_can_fix_every_problem():
    unreachable, wrong = Problem(code="HUB_UNREACHABLE"), Problem(code="OUT_OF_RANGE")

    assert kind_of([unreachable]) == ("ABORTED", 1, True)
    assert kind_of([unreachable, wrong]) == ("INVALID_ARGUMENT", 2, False)
    assert kind_of([Problem(code="NO_EFFECT"), unreachable]).status == "ABORTED"  # A warning decides nothing.


def test_a_problem_names_its_field_once():
    assert describe(Problem(field="steps", reason="steps must be at least 1.")) == "steps must be at least 1."
    assert describe(Problem(field="seed", reason="seeds are whole numbers.")) == "seed: seeds are whole numbers."
