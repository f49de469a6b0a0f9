# The folds of Tsiami, Koutras and Maragos (STAViS).
folds:
  test:
    - [Bearpark_climbing, Car_railcrossing, Cockpit_Landing, Fire_Domino, Notre_Dame,
      Playing_on_water_slide, Saving_dolphines, Valparaiso_Downhill]
    - [Air_Force_One, Bus_in_Rock_Tunnel, car_over_camera, Cooking, Paintball, playing_ball,
      Uncut_Evening_Flight]
    - [Base_jumping, Bike_Polo, Eiffel_Tower, Excavators_river_crossing, Jumps,
      Kids_playing_in_leaves, paluma_jump, Statue_of_Liberty]
  never_tested: [Scuba, St_Maarten_Landing]
  left_out: {2: [St_Maarten_Landing], 3: [Scuba]}
