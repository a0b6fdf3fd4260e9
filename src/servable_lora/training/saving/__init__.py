"""What happens when the trainer or the user saves. Start at `session.SaveSession.run`."""
