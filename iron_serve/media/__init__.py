"""Images and audio: from a request's files to the soft tokens that stand for them in a prompt."""
