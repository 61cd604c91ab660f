"""DAgger: collecting episodes into shards, and learning from them."""
