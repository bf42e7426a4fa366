"""Where a rank stands among the others, and how they meet and send each other rows."""
