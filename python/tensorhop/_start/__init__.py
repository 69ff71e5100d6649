"""Starting spawned children from a template, an interpreter that has imported their libraries.

The first child is really spawned, and writes its imports in an `import_log` (`first_child.py`). A
`template` repeats them and hides the modules (`preload.py`), and forks the later children. Each of
those runs the program's modules itself, and is handed a library when it reaches the import
(`child.py`). Until it has them all it may do nothing that another process could notice
(`watch.py`), so it can still fall back to a real spawn. `starter.py` is the parent's side.
See docs/internals/architecture.md.
"""
