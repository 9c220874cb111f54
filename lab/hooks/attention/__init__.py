"""The packed and the padded attention path, with their cache and kernels."""
