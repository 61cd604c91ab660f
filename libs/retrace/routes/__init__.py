"""Teaching: a recording becomes keyframes, and keyframes become a route file."""
