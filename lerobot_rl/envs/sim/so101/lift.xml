<!-- The SO-101 on a table whose top is z = 0, with a 3 cm cube in front of it. -->
<mujoco model="so101_lift">
  <include file="../../../robots/so101.xml"/>

  <statistic center="0.15 0 0.1" extent="0.5"/>
  <visual>
    <!-- Software rendering pays for every triangle and every texel of the shadow map. -->
    <quality shadowsize="1024" offsamples="4" numslices="14" numstacks="4" numquads="1"/>
    <headlight ambient="0.42 0.42 0.42" diffuse="0.3 0.3 0.3" specular="0 0 0"/>
    <map znear="0.01" zfar="10" shadowclip="0.8"/>
  </visual>

  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.5 0.58 0.68" rgb2="0.2 0.25 0.33" width="32" height="192"/>
    <material name="table" rgba="0.86 0.85 0.83 1" specular="0"/>
    <material name="mat" rgba="0.36 0.5 0.6 1" specular="0"/>
    <material name="cube" rgba="0.95 0.16 0.14 1" specular="0.1"/>
  </asset>

  <worldbody>
    <!-- With the light further away, or a smaller shadowclip, the shadow map speckles the table. -->
    <light type="directional" pos="0.3 -0.05 0.45" dir="-0.25 0.2 -1" diffuse="0.5 0.5 0.48" specular="0.2 0.2 0.2"/>
    <geom name="table" type="plane" size="1 1 1" group="3" friction="0.6" solref="0.01 1" solimp="0.98 0.995 0.001"/>
    <!-- These only show the table and the workspace; the unseen plane is what things rest on. -->
    <geom type="box" pos="0.17 0 -0.012" size="0.29 0.3 0.012" material="table" contype="0" conaffinity="0"/>
    <geom type="box" pos="0.2 0 0" size="0.09 0.1 0.0004" material="mat" contype="0" conaffinity="0"/>

    <camera name="front" pos="0.47 0 0.19" xyaxes="0 1 0 -0.48 0 0.877" fovy="42"/>
    <camera name="video" pos="0.55 -0.33 0.31" xyaxes="0.64 0.768 0 -0.284 0.237 0.929" fovy="38"/>

    <body name="cube" pos="0.2 0 0.015">
      <freejoint name="cube"/>
      <geom name="cube" type="box" size="0.015 0.015 0.015" mass="0.02" material="cube" friction="0.6" solref="0.01 1"
            solimp="0.98 0.995 0.001"/>
    </body>
  </worldbody>
</mujoco>
