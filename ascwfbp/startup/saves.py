"""Stops a job that `ascwfbp compare` runs before it saves a model, or destroys an earlier file.

Other writes, such as logs, go ahead and are listed. What C code or another program writes is not
seen, but for the savers below.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import wrapt

JOURNAL = "written.jsonl"
# A framework's saver comes before torch's: it writes smaller files first, and deletes old ones.
SAVERS = {
    "transformers.trainer": ("Trainer.save_model",),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "peft.peft_model": ("PeftModel.save_pretrained",),
    "accelerate.accelerator": ("Accelerator.save_state", "Accelerator.save_model"),
    "lightning.pytorch.trainer.trainer": ("Trainer.save_checkpoint",),
    "pytorch_lightning.trainer.trainer": ("Trainer.save_checkpoint",),
    "torch.distributed.checkpoint.state_dict_saver": ("save", "async_save"),
    "torch.jit": ("save", "ScriptModule.save", "RecursiveScriptModule.save"),
    "torch.export": ("save",),
    "torch.onnx": ("export",),
    "torch.package": ("PackageExporter.__init__",),
    "safetensors.torch": ("save_file",),
    "safetensors.numpy": ("save_file",),
}
DELETIONS = ("os.truncate", "os.remove", "shutil.rmtree")
CACHES = ("~/.cache", "~/.triton", "$XDG_CACHE_HOME", "$HF_HOME", "$TORCHINDUCTOR_CACHE_DIR")


def read_journal(scratch: Path) -> dict[str, bool]:
    """Each file that was opened for writing, and whether it had contents from before."""
    lines = (scratch / JOURNAL).read_text().splitlines()
    return dict(reversed([json.loads(line) for line in lines]))


class Guard:
    """`scratch` holds the journal and the job's temporary files. `began` is the command's time."""

    def __init__(self, scratch: Path, began: float, hold: Callable[[str], NoReturn]) -> None:
        self._scratch, self._began, self._hold = scratch, began, hold
        caches = (os.path.expanduser(os.path.expandvars(folder)) for folder in CACHES)
        self._exempt = [Path(os.path.realpath(f)) for f in (str(scratch), "/dev", "/proc", *caches)]
        self._noted: set[str] = set()
        sys.addaudithook(self._audit)
        for module in ("torch", "torch.serialization"):
            wrapt.wrap_function_wrapper(module, "save", self._torch_save)
        for module, names in SAVERS.items():
            wrapt.register_post_import_hook(functools.partial(self._wrap, names), module)

    def _wrap(self, names: tuple[str, ...], module: Any) -> None:
        for name in names:
            with contextlib.suppress(AttributeError):  # Another release. Its files are still seen.
                wrapt.wrap_function_wrapper(module, name, functools.partial(self._saver, name))

    def _saver(self, name: str, *_: object) -> NoReturn:
        self._hold(f"call {name}()")

    def _torch_save(self, save: Any, _: object, args: Any, kwargs: Any) -> Any:
        target = args[1] if len(args) > 1 else kwargs.get("f")
        path = self._path(target) or self._path(getattr(target, "name", None))
        if path is not None:
            self._hold(f"save {path}")
        return save(*args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & (os.O_WRONLY | os.O_RDWR) and (path := self._path(args[0])):
                if args[2] & os.O_TRUNC:
                    self._protect(path, "overwrite")
                elif not args[2] & (os.O_APPEND | os.O_EXCL):
                    self._protect(path, "open, in a mode that allows changes,")
                self._note(path)
        elif event == "os.rename":
            self._protect(self._path(args[0]), "move")
            self._protect(path := self._path(args[1]), "replace")
            if path is not None:
                self._note(path)
        elif event in DELETIONS and (event != "os.remove" or args[1] in (-1, None)):
            self._protect(self._path(args[0]), "delete")

    def _path(self, given: object) -> Path | None:
        """None unless it is a name, and for a file of the user's."""
        if not isinstance(given, str | bytes | os.PathLike):
            return None
        path = Path(os.path.realpath(os.fsdecode(given)))
        is_aid = "__pycache__" in path.parts or path.suffix == ".lock"
        return None if is_aid or any(map(path.is_relative_to, self._exempt)) else path

    def _protect(self, path: Path | None, verb: str) -> None:
        if path is not None and any(
            map(self._is_old, path.rglob("*") if path.is_dir() else [path])
        ):
            self._hold(f"{verb} {path}")

    def _is_old(self, path: Path) -> bool:
        if not path.is_file() or not (status := path.stat()).st_size:
            return False
        return status.st_mtime < self._began or read_journal(self._scratch).get(str(path), False)

    def _note(self, path: Path) -> None:
        if str(path) not in self._noted:
            self._noted.add(str(path))
            with (self._scratch / JOURNAL).open("a") as journal:
                journal.write(f"{json.dumps([str(path), self._is_old(path)])}\n")
