"""Small pieces that every layer uses: atomic files, keyed randomness, image sizes, the reporter and the journal."""
