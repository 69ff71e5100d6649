"""A template's life: when there is one, and what happens when it is killed, stopped or idle."""

import pytest
from support import wait_until
from support.processes import is_running

FIND = """
import signal
import numpy, psutil

def keepers():
    children = psutil.Process().children()
    return [it for it in children if "'template'" in " ".join(it.cmdline())]

def template():
    (keeper,) = keepers()
    return keeper.children()[0]
"""


def test_a_light_program_and_a_single_child_get_none(script):
    main = """
    import psutil
    ask(int), ask(int)
    import numpy
    ask(int)
    assert len(psutil.Process().children()) == 1, "more than the resource tracker"
    """
    script(main, "")


def test_children_are_really_spawned_while_it_is_stopped(script):
    main = """
    warm_up()
    (stopped := template()).suspend()
    assert ask(abs, -1) == (False, 1) and not stopped.is_running()
    assert ask(abs, -1) == (True, 1)
    """
    script(main, FIND)


def test_its_death_is_not_seen_by_wait(script):
    main = """
    warm_up()
    (killed := template()).kill()
    while killed.is_running():
        time.sleep(0.01)
    assert os.waitpid(-1, os.WNOHANG) == (0, 0)
    child = multiprocessing.get_context("spawn").Process(target=sys.exit, args=(3,))
    child.start()
    assert os.wait() == (child.pid, 3 << 8)
    assert ask(int)[0] and len(keepers()) == 1
    """
    script(main, FIND)


def test_it_ends_when_idle_and_comes_back(script):
    main = """
    from tensorhop._start import starter
    starter.IDLE_SECONDS = 0.5
    warm_up()
    while keepers()[0].children():
        time.sleep(0.01)
    assert ask(int)[0]
    """
    script(main, FIND)


def test_it_survives_ctrl_c_in_silence(script):
    main = """
    signal.signal(signal.SIGINT, lambda *_: None)
    warm_up()
    before = template()
    os.killpg(0, signal.SIGINT)
    assert ask(int)[0] and template() == before
    """
    assert script(main, FIND) == ""


def test_an_alarm_during_the_wait_for_it_is_raised(script):
    main = """
    def ring(*_):
        raise TimeoutError("alarm")

    ask(int)
    signal.signal(signal.SIGALRM, ring)
    template = sys.modules["tensorhop._start.starter"]._Template
    wait = template.wait
    template.wait = lambda *args: signal.raise_signal(signal.SIGALRM)
    try:
        ask(int)
    except TimeoutError as error:
        print(error)
    template.wait = wait
    assert ask(int)[0]
    """
    assert script(main, FIND) == "alarm\n"


@pytest.mark.parametrize("ending", ["", "os._exit(0)"])
def test_it_ends_with_its_program(script, ending):
    output = script(f"warm_up(); print(keepers()[0].pid, template().pid); {ending}", FIND)

    wait_until(lambda: not any(map(is_running, map(int, output.split()))))


def test_starts_on_many_threads_share_one(script):
    main = """
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda n: ask(abs, -n), range(8)))
    assert [n for _, n in answers] == list(range(8))
    assert sum(is_child_warm for is_child_warm, _ in answers) == 7 and len(keepers()) == 1
    """
    script(main, FIND)


def test_top_says_how_children_start(script):
    main = """
    import subprocess
    top = [sys.executable, "-m", "tensorhop", "top", "--once", "--interval", "0.01"]
    for _ in range(2):
        ask(int)
        print(subprocess.check_output([*top, str(os.getpid())], text=True))
    """
    output = script(main)
    assert "start cold: only one has started" in output and "start warm, with numpy" in output
