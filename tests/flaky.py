"""`flaky://` is a local folder behind a poor network. As a script, it runs a command with that."""

import os
import random
import runpy
import sys
import time

import fsspec
from fsspec.implementations.local import LocalFileSystem

from co_jax.storage import leases, remote


class Flaky(LocalFileSystem):
    protocol = "flaky"
    failing = float(os.environ.get("FLAKY_SHARE", 0))
    delay = float(os.environ.get("FLAKY_DELAY", 0))
    hook = None  # is told each change before it is made

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("flaky://"))

    def _try(self, action, path, torn=None):
        time.sleep(self.delay)
        if Flaky.hook and ".lease" not in path:
            Flaky.hook(action, path)
        if random.random() < self.failing:
            if torn:
                super().pipe_file(path, torn[: len(torn) // 2])
            raise ConnectionError("the network broke")

    def pipe_file(self, path, value, mode="overwrite", **options):
        self._try("write", path, value if mode == "overwrite" else None)
        with self.open(path, "xb" if mode == "create" else "wb") as file:  # as a bucket does
            file.write(value)

    def mv(self, source, path, **options):
        self._try("move", path)
        super().mv(source, path, **options)

    def rm_file(self, path):
        self._try("delete", path)
        super().rm_file(path)

    def ls(self, path, **options):
        if random.random() < self.failing:
            raise ConnectionError("the network broke")
        return super().ls(path, **options)


QUICK = {(leases, "BEAT_SECONDS"): 0.25, (remote, "PAUSES"): (0.001,) * 12}


def register():
    fsspec.register_implementation("flaky", Flaky, clobber=True)


if __name__ == "__main__":
    register()
    for (module, name), value in QUICK.items():
        setattr(module, name, value)
    runpy.run_module(f"experiments.{sys.argv.pop(1)}", run_name="__main__")
