"""Check that programs written for the latest release still work: python .ci/released.py [CHECK...]

The release is taken out of git history. Its documented names, its manual and its examples are then
tried on the package and the crate of this working tree. Python programs that have not changed since
are left to today's tests.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Kept between runs, so that the crate's dependencies are built once.
BUILDS = ROOT / "target/released"
RELEASE = "35cae22"
# Its examples that need no arguments, no download and no GPU.
EXAMPLES = ["demo.py", "inference_server.py", "learner_and_actors.py", "stream_weights.py"]

MANIFEST = """\
[package]
name = "user"
edition = "2024"

[dependencies]
ndarray = "*"
tensorhop = {{ path = "{crate}", features = ["ndarray"] }}

[profile.dev]
debug = false

[workspace]
"""
DOCTEST = re.compile(r"^ *//[/!] ```.*\n(?: *//[/!].*\n)*? *//[/!] ```$", re.MULTILINE)


def blocks(tree, language):
    """The code in a tree's manual, as (page, source)."""
    fenced = re.compile(rf"^( *)```{language} *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
    for page in [tree / "README.md", *sorted(tree.glob("docs/**/*.md"))]:
        for _, source in fenced.findall(page.read_text()):
            yield page, textwrap.dedent(source)


def python_blocks(tree):
    return {code for _, code in blocks(tree, "python") if not code.startswith("# Needs a GPU.")}


def rust_snippets(tree):
    """The release's doctests and its manual's Rust, as (origin, fenced block)."""
    for file in sorted(tree.glob("crates/tensorhop/src/**/*.rs")):
        for comment in DOCTEST.findall(file.read_text()):
            yield file.stem, re.sub(r"(?m)^ *//[/!] ?", "", comment)
    for page, code in blocks(tree, "rust"):
        # They wait for a program in another language, so they are only compiled.
        yield page.stem, f"```no_run\n{code}Ok::<(), tensorhop::Error>(())\n```"


class Trial:
    """The release, unpacked in `folder`. Each check returns whether it passed."""

    def __init__(self, folder):
        self.tree, self.sources = folder / "tree", folder / "sources"
        self.crate = BUILDS / RELEASE
        archive = subprocess.run(
            ["git", "-C", ROOT, "archive", RELEASE], stdout=subprocess.PIPE, check=False
        )
        if archive.returncode:
            sys.exit(f"git lacks {RELEASE}. In a shallow clone: git fetch --unshallow")
        self.tree.mkdir()
        subprocess.run(["tar", "-x", "-C", self.tree], input=archive.stdout, check=True)
        self._write_crate()
        # With the release's own code out of its tree, nothing can run on that by mistake.
        (self.tree / "python/tensorhop").rename(self.sources)
        shutil.rmtree(self.tree / "crates")
        self.env = {
            **os.environ,
            "PYTHONPATH": str(ROOT / "python"),
            "CARGO_TARGET_DIR": str(BUILDS / "target"),
            # PyTorch's threads spin while they wait, which takes minutes on a busy machine.
            "OMP_NUM_THREADS": "1",
        }
        where = [sys.executable, "-c", "import tensorhop; print(tensorhop.__file__)"]
        imported = subprocess.check_output(where, cwd=self.tree, env=self.env, text=True).strip()
        if not Path(imported).is_relative_to(ROOT / "python"):
            sys.exit(f"Python imports {imported}, and not the package in {ROOT}")

    def _write_crate(self):
        """A user's crate, with the release's examples as its own and the snippets as doctests."""
        shutil.rmtree(self.crate, ignore_errors=True)
        # Cargo goes by the age of files, so the copies must not keep the archive's dates.
        examples = self.tree / "crates/tensorhop/examples"
        shutil.copytree(examples, self.crate / "examples", copy_function=shutil.copy)
        shutil.copy(ROOT / "Cargo.lock", self.crate)
        (self.crate / "Cargo.toml").write_text(MANIFEST.format(crate=ROOT / "crates/tensorhop"))
        items = [
            f"{textwrap.indent(block, '/// ', lambda _: True)}\npub mod {origin.lower()}_{n} {{}}\n"
            for n, (origin, block) in enumerate(rust_snippets(self.tree))
        ]
        assert items, "no Rust was found in the release's documentation"
        (self.crate / "src").mkdir()
        (self.crate / "src/lib.rs").write_text("\n".join(items))

    def _run(self, *command, timeout=1200):
        done = subprocess.run(command, cwd=self.tree, env=self.env, timeout=timeout, check=False)
        return done.returncode == 0

    def _cargo(self, *arguments):
        return self._run("cargo", *arguments, "-q", "--manifest-path", self.crate / "Cargo.toml")

    def names(self):
        script = ROOT / ".ci/released_names.py"
        return self._run(sys.executable, script, self.sources, self.tree / "docs/api.md")

    def rust(self):
        return all([self._cargo("check", "--examples"), self._cargo("test", "--doc")])

    def examples(self):
        paths = [f"examples/{name}" for name in EXAMPLES]
        # Today's tests do not run the demo.
        changed = [at for at in paths if "demo" in at or _text(self.tree / at) != _text(ROOT / at)]
        print(f"running {len(changed)} of {len(paths)}")
        return not [path for path in changed if not self._run(sys.executable, path)]

    def manual(self):
        released = python_blocks(self.tree)
        assert released, "no Python was found in the release's manual"
        changed = released - python_blocks(ROOT)
        print(f"running {len(changed)} of {len(released)}")
        return not [source for source in sorted(changed) if not self._run_block(source)]

    def _run_block(self, source):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "block.py").write_text(source)
            options = {"cwd": folder, "env": self.env, "capture_output": True, "text": True}
            done = subprocess.run([sys.executable, "block.py"], timeout=300, check=False, **options)
        # A child's exception does not change its parent's exit status.
        if has_failed := done.returncode or "Traceback" in done.stderr:
            print(source, done.stdout, done.stderr, sep="\n")
        return not has_failed


def _text(path):
    return path.read_text() if path.exists() else None


CHECKS = ["names", "rust", "examples", "manual"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"some of: {', '.join(CHECKS)} (default: all)")
    checks = parser.parse_args().checks or CHECKS
    if unknown := set(checks) - set(CHECKS):
        parser.error(f"there is no check {unknown.pop()!r}")
    broken, start = [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(Path(folder))
        for check in checks:
            print(f"== {check} of {RELEASE} (at {time.monotonic() - start:.0f} s)", flush=True)
            if not getattr(trial, check)():
                broken.append(check)
    print(f"== broken: {', '.join(broken) or 'nothing'} (at {time.monotonic() - start:.0f} s)")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
