"""The checks of `opdv doctor`. Each gives a row of its table, and none stops the others.

Start at checkup.py. It and the modules that it imports need only torch. kernels.py, steps.py and full_size.py
need Megatron and transformers too, and are imported only in the processes that run them.
"""
