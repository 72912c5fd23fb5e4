"""Finds, fetches and loads base models."""
