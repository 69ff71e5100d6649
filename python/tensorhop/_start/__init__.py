"""Starting spawned children from a template, an interpreter that has imported their libraries.

The first child is really spawned, and writes its imports in a `lesson` (`learner.py`). A `template`
repeats them, hides the modules, and forks the later children. Each of those runs the program's
modules itself, and is handed a library when it reaches the import (`child.py`). Until it has them
all it may do nothing that another process could notice (`watch.py`), so on any doubt it can still
start again as a real child. `starter.py` is the parent's side.
See docs/internals/architecture.md.
"""
