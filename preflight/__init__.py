"""Tools for operators: node checks, diagnosis, the link test and the benchmark."""
