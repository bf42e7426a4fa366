"""What each trainer needs to train on a stream, with the segments of its rows kept apart."""
