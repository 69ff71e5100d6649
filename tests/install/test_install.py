import sys

import pytest
from support.command import RUN


def test_run_reaches_every_descendant(programs):
    programs.run("kinds.py", "run", launcher=RUN)


def test_install_reaches_every_descendant_and_the_names_bound_before_it(programs):
    programs.run("kinds.py", "install")


def test_install_reaches_children_that_ignore_the_environment(programs):
    paths = f"import sys, runpy; sys.path[:] = {sys.path!r}; del sys.argv[0]"
    start = f"{paths}; runpy.run_path(sys.argv[0], run_name='__main__')"
    programs.run("kinds.py", "install-isolated", launcher=["-I", "-c", start])


@pytest.mark.parametrize("launcher", [(), RUN])
def test_exit_handlers_keep_their_order(programs, tmp_path, launcher):
    program = "unedited:child_is_joined_before_earlier_exit_handlers"
    assert programs.run(program, tmp_path / "folder", launcher=launcher) == "True\n"


def test_the_drop_in_alone_installs_nothing(programs):
    programs.run_source("""
        import multiprocessing.connection, os
        from multiprocessing import connection, process
        owners = multiprocessing, connection.Connection, process.BaseProcess
        before = [dict(vars(owner)) for owner in owners], dict(os.environ)
        import tensorhop.multiprocessing
        assert all(vars(o)[k] is v for o, was in zip(owners, before[0]) for k, v in was.items())
        assert os.environ == before[1]
        assert type(multiprocessing.get_context("spawn").Lock()).__module__.startswith("multi")
    """)


@pytest.mark.parametrize(
    ("arguments", "launcher"),
    [
        ("multiprocessing fork first", RUN),
        ("multiprocessing spawn first", RUN),
        ("multiprocessing fork in-workers", RUN),
        ("multiprocessing spawn without_locks", RUN),
        ("tensorhop.multiprocessing forkserver first", ()),
        ("share_tensors", RUN),
        ("follow_the_parent", RUN),
    ],
)
def test_a_limit_on_file_size_stops_no_message(programs, arguments, launcher):
    programs.run("file_size_limit.py", *arguments.split(), launcher=launcher)
