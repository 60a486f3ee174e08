"""The measured process: it verifies, times blocks, and answers on a private socket."""
