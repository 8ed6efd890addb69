import rig

rig.check_our_models("qnn")
