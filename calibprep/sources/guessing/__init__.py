"""What is inferred from names and looks. A guess may warn, but only proof leaves a file out."""
