"""The generated blocks of the README and docs/. Each takes the recorded run and returns Markdown."""
