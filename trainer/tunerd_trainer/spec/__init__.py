"""From the spec that the user wrote to the one that runs, without torch: defaults, checks, schedules and updates."""
