"""Code that is specific to one library, with a file or a folder for each.

A library's objects are recognised by the names of their classes, without importing it. The rest of
nbsize asks through ``quantization``, ``declared_inputs``, ``optimizer_catalog`` and ``quirks``.
"""
