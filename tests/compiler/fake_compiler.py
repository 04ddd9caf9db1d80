"""A replacement for `load_or_compile` that needs no compiler, and can miscompile one operator."""

from torch import nn
from torch.fx import Interpreter


def substitute_operator(operator, replacement):
    class SubstitutingInterpreter(Interpreter):
        def call_function(self, target, args, kwargs):
            return (replacement if target is operator else target)(*args, **kwargs)

    def load_or_compile(graph, inputs, device):
        return lambda arguments: SubstitutingInterpreter(nn.Module(), graph=graph).run(*arguments)

    return load_or_compile
