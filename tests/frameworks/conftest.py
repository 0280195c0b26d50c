import importlib.util

collect_ignore = [] if importlib.util.find_spec("tensorflow") else ["test_tensorflow.py"]
