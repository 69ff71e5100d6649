"""The registry of changes to other modules."""

import pytest
from support import ROOT
from support.command import only_with, report, tensorhop
from tensorhop._patch import registry


@pytest.mark.parametrize("patch", registry.PATCHES, ids=lambda patch: patch.name)
def test_each_fits_what_is_installed_and_is_where_it_says(patch):
    (name,) = [name for name, value in vars(registry).items() if value is patch]
    assert name in (ROOT / "python/tensorhop" / patch.where).read_text()
    pytest.importorskip(patch.module)
    assert patch.mismatch() is None


def test_every_change_to_the_standard_library_is_listed(programs):
    programs.run("unlisted_changes.py")


@pytest.mark.parametrize("patch", ["CONTEXTS", "PROCESSES", "PIPES", "EXECUTORS", "MANAGERS"])
def test_a_program_works_without_one_whose_target_has_changed(programs, patch):
    programs.run("changed_target.py", patch)


def test_doctor_prints_them_and_says_which_stands_aside(tmp_path):
    options = only_with(tmp_path)
    (tmp_path / "site/cupy.py").write_text("__version__ = '0'")
    found = {patch["name"]: patch for patch in report("doctor", **options)["patches"]}
    assert list(found) == [patch.name for patch in registry.PATCHES]
    assert found["pipes"]["status"] == "ok" and "Connection.send" in found["pipes"]["changes"]
    assert found["pin thread"]["status"] == "skipped"
    assert found["cupy's captures"]["status"] == "warning"
    text = tensorhop("doctor", **options).stdout
    assert registry.PIPES.why in text and "stands aside: cupy has no cuda.Stream" in text
