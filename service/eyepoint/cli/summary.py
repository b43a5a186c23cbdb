"""The per-person summary that `eyepoint track` prints when it ends."""

from collections import Counter, defaultdict

from eyepoint.results import FrameResult


class TrackingSummary:
    """Accumulates the visible time and the blink counts of each track ID."""

    def __init__(self) -> None:
        self._last_result: FrameResult | None = None
        self._visible_seconds: dict[int | None, float] = defaultdict(float)
        self._blink_counts: Counter[int | None] = Counter()
        self._single_eye_blink_counts: Counter[int | None] = Counter()

    def add_result(self, result: FrameResult) -> None:
        """Record the next frame. The previous frame's faces count as visible until its time."""
        for face in result.faces:
            self._visible_seconds.setdefault(face.id, 0.0)
        if previous_result := self._last_result:
            for face in previous_result.faces:
                self._visible_seconds[face.id] += max(result.time - previous_result.time, 0)
        for blink in result.blinks or ():
            counts = self._blink_counts if blink.eye == "both" else self._single_eye_blink_counts
            counts[blink.id] += 1
        self._last_result = result

    def __str__(self) -> str:
        if self._last_result is None:
            return ""
        frame_count = self._last_result.frame + 1
        lines = [f"Frames: {frame_count:,}. People: {len(self._visible_seconds):,}."]
        for track_id, seconds in self._visible_seconds.items():
            line = f"id {track_id}: {seconds:.1f} s in view"
            if self._last_result.blinks is not None:
                blink_count = self._blink_counts[track_id]
                blinks_per_minute = 60 * blink_count / seconds if seconds else 0
                line += f"; blinks: {blink_count}, or {blinks_per_minute:.1f} per minute"
                line += f"; single-eye blinks: {self._single_eye_blink_counts[track_id]}"
            lines.append(line)
        return "".join(f"{line}\n" for line in lines)
