from support.gpu_targets import IS_NVIDIA

# Nothing can stand in for the GPU here, and CI takes a skip for a missing tool.
collect_ignore = [] if IS_NVIDIA else ["test_hardware.py"]
