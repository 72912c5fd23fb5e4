"""Finds and loads base models, and adapts them: families, objectives, methods, quantization and compilation."""
