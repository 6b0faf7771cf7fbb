"""Background subtraction in frames, around OpenCV."""

import cv2
import numpy as np


class Detector:
    def __init__(self, shape):
        self.mean, self.variance = np.zeros(shape, np.float32), np.ones(shape, np.float32)

    def update(self, frame):
        difference = frame.astype(np.float32) / 255 - self.mean
        moving = (difference**2 > 6.25 * self.variance).any(axis=-1)
        self.mean += 0.05 * difference
        self.variance += 0.05 * (difference**2 - self.variance)
        return moving.astype(np.uint8) * 255


def cleaned(mask):
    return cv2.medianBlur(mask, 5)


frames = np.random.default_rng(0).integers(0, 256, (4, 720, 1280, 3), np.uint8)
detector = Detector(frames.shape[1:])
for number in range(150):
    cleaned(detector.update(frames[number % 4]))
