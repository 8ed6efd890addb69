from calibprep.tensorrt.cursor import Calibrator as Calibrator  # MOVED
