"""What differs between model families. Nothing outside this package asks which family it has."""
