"""Making Triton's interpreter quick enough for whole models."""


def hasten_interpreter():
    """It patches Triton's language again on every nested call, which takes most of its time."""
    from triton.runtime import interpreter

    patching_call, seen = interpreter.InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):
        if self.fn in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self.fn)
        return patching_call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
