"""All that touches Keras's internals, a framework, NVML or the host."""
