# No declarations: compiling the loops as they are is what pays.
