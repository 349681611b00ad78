"""The speech task: Whisper and CTC models."""
