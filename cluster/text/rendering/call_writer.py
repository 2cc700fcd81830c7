"""Tool calls as a dialect's text."""

from collections.abc import Sequence
from string import Template

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.arguments import arguments_of, dumps
from moeray.cluster.text.dialects import Dialect, frame
from moeray.cluster.text.parts import Call


def write_calls(dialect: Dialect, calls: Sequence[Call], first_index: int = 0) -> str:
    def arguments(call: Call) -> str:
        checkpoint()
        if dialect.parameter is None:
            return call.arguments
        written = "".join(
            Template(dialect.parameter).substitute(
                key=key,
                string=dumps(isinstance(value, str)),
                value=value if isinstance(value, str) else dumps(value),
            )
            for key, value in arguments_of(call).items()
        )
        return written or dialect.no_parameters

    before, between, after = frame(dialect)
    bodies = [
        Template(dialect.body).substitute(name=call.name, index=index, arguments=arguments(call))
        for index, call in enumerate(calls, first_index)
    ]
    return before + between.join(bodies) + after
