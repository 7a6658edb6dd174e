"""Finds a model's blocks: the modules whose parameters are needed only while they run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from torch import nn

from ascwfbp.profiler.graph.calls import Call, Code
from ascwfbp.profiler.graph.slots import Slot

LISTS = (nn.ModuleList, nn.Sequential)
LEAST_SHARE, LEAST_SHARE_IN_A_LIST = 1 / 200, 1 / 1000  # Of the parameters' bytes.


def find_blocks(model: nn.Module, slots: Sequence[Slot], code: Code) -> tuple[str, ...]:
    """In the order in which they first run. A tied or small parameter may be in none."""
    readers: dict[str, list[Call]] = defaultdict(list)
    starts: dict[str, int] = {}
    for at, call in enumerate(code.calls):
        for ref in call.read:
            readers[ref.name].append(call)
        for path in call.within:
            starts.setdefault(path, at)
    owners = {id(slot.get()): slot for slot in slots}
    total = _bytes(model)

    def is_closed(path: str, module: nn.Module) -> bool:
        own = [owners[id(parameter)] for parameter in module.parameters()]
        return path in starts and all(
            all(name.startswith(f"{path}.") for name in slot.names)
            and all(path in call.within for call in readers[slot.name])
            for slot in own
        )

    def inside(prefix: str, parent: nn.Module) -> Iterator[str]:
        least = total * (LEAST_SHARE_IN_A_LIST if isinstance(parent, LISTS) else LEAST_SHARE)
        for name, module in parent.named_children():
            if (size := _bytes(module)) < max(least, 1):
                continue
            can_split = _has_repeats(module) or (size > total / 2 and list(module.children()))
            if not can_split and is_closed(prefix + name, module):
                yield prefix + name
            else:
                yield from inside(f"{prefix}{name}.", module)

    return tuple(sorted(inside("", model), key=starts.__getitem__))


def _bytes(module: nn.Module) -> int:
    return sum(p.numel() * p.element_size() for p in module.parameters())


def _has_repeats(module: nn.Module) -> bool:
    """Whether it holds a list of like layers, each with parts of its own."""
    for each in module.modules():
        layers = (child for child in each.children() if list(child.children()) and _bytes(child))
        if isinstance(each, LISTS) and max(Counter(map(type, layers)).values(), default=0) > 1:
            return True
    return False
