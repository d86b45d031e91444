# Draw a progress curve for each episode of a video, a folder or a data set.
#
#   vla-rl progress score data=clip.mp4 model=runs/critic instruction='clean the table'
#   vla-rl progress score data=videos/ model=gvl model.vlm=HuggingFaceTB/SmolVLM-256M-Instruct

data: null         # a video, a folder of videos or stills, a LeRobot data set or hub id, or LIBERO HDF5
model: null        # a name below, NAME:VLM, or the folder or hub id of a fitted critic; model.KEY= sets its keys
instruction: null  # null: the data's own
cameras: null      # null: the model's own, or the main one
examples: null     # successful episodes, for models that take some; null: the data's other episodes
frames: null       # evenly spaced, in each episode; null: the model's number
videos: 50         # episodes to show in the report
seed: 0
out: null          # null: a new folder under runs/
